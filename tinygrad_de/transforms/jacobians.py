"""Many derivatives at once: `vmap` over the sweeps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_de.engine.dispatch import apply
from tinygrad_de.engine.dtypes import INT64
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.ops.movement import IOTA
from tinygrad_de.programs.leaves import move_axis
from tinygrad_de.transforms.derivatives import Argnums, Linearization, linearize, named_like
from tinygrad_de.transforms.vectorizing import vmap

_FEW_OUTPUTS = 256  # Up to here reverse mode is cheap whatever the inputs, and it works with every custom rule.


def _on_unit_vectors(sweep: Callable[..., list[Tensor]], tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """For each tensor, the sweep's results for each of its elements, stacked."""

    def for_tensor(x: Tensor) -> list[Tensor]:
        positions = apply(IOTA, size=x.size, dtype=INT64, device=x.device)
        units = (positions[:, None] == positions).astype(x.dtype).reshape((x.size, *x.shape))
        results: list[Tensor] = vmap(lambda unit: sweep([unit if other is x else None for other in tensors]))(units)
        return results

    return [for_tensor(x) for x in tensors]


def _blocks(call: Linearization) -> list[list[Tensor]]:
    """For each output and variable, the derivative with the output's elements first."""
    if sum(y.size for y in call.outputs) <= max(_FEW_OUTPUTS, 4 * sum(x.size for x in call.variables)):
        return _on_unit_vectors(call.pull, call.outputs)
    columns = _on_unit_vectors(call.push, call.variables)
    return [[move_axis(column[i], 0, y.ndim) for column in columns] for i, y in enumerate(call.outputs)]


def jacobian(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The derivative of every element of f's result by every element of an argument: shape `y.shape + x.shape`.

    For containers, the result's structure is outside and the argument's inside. It uses reverse mode, or forward
    mode if the result is much the larger. With `has_aux`, `f` returns `(value, aux)` and this `(Jacobian, aux)`.

    >>> import tinygrad_de as td
    >>> td.jacobian(lambda x: x * x)(td.Tensor([1.0, 2.0])).tolist()
    [[2.0, 0.0], [0.0, 4.0]]
    """

    @named_like(f)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        call = linearize("jacobian", f, argnums, has_aux, args, kwargs)
        found = call.output_layout.fill(
            call.input_layout.fill(
                call.hand_out([block.reshape(y.shape + x.shape) for x, block in zip(call.variables, row)])
            )
            for y, row in zip(call.outputs, _blocks(call))
        )
        call.close()
        return (found, call.aux) if has_aux else found

    return differentiated


def hessian(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The second derivatives of `f`, as the Jacobian of its Jacobian: shape `y.shape + x.shape + x.shape`.

    >>> import tinygrad_de as td
    >>> td.hessian(lambda x: x[0] * x[0] * x[1])(td.Tensor([1.0, 3.0])).tolist()
    [[6.0, 2.0], [2.0, 0.0]]
    """
    return jacobian(jacobian(f, argnums, has_aux), argnums, has_aux)
