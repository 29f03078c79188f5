from tinygrad_de.native import MANY_PASSES, MANY_STEPS, WINDOWED
from tinygrad_de.native import native as native_from

__all__ = ["MANY_PASSES", "MANY_STEPS", "WINDOWED", "native_from"]
