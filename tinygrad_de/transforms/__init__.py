"""Functions that take a function and give another. They follow JAX, and nest with each other and with `td.jit`."""

from tinygrad_de.transforms.call import checkpoint
from tinygrad_de.transforms.control import cond, while_loop
from tinygrad_de.transforms.custom import custom_vjp, primitive
from tinygrad_de.transforms.derivatives import grad, jvp, value_and_grad, vjp
from tinygrad_de.transforms.jacobians import hessian, jacobian
from tinygrad_de.transforms.modules import functional_call, per_sample_gradients
from tinygrad_de.transforms.scanning import scan
from tinygrad_de.transforms.vectorizing import vmap

__all__ = [
    "checkpoint",
    "cond",
    "custom_vjp",
    "functional_call",
    "grad",
    "hessian",
    "jacobian",
    "jvp",
    "per_sample_gradients",
    "primitive",
    "scan",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
