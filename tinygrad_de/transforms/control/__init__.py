"""Control flow that depends on data, in a form that can be traced."""

from tinygrad_de.transforms.control.branching import cond
from tinygrad_de.transforms.control.looping import while_loop

__all__ = ["cond", "while_loop"]
