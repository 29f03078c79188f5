"""Native code for eager mode, where NumPy would copy every window, make many passes, or take many small steps."""

from tinygrad_de.native.choice import MANY_OPS, MANY_PASSES, MANY_STEPS, WINDOWED, as_input, native

__all__ = ["MANY_OPS", "MANY_PASSES", "MANY_STEPS", "WINDOWED", "as_input", "native"]
