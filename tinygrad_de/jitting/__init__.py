"""From an imperative function to guarded native code.

`function` and `cache` are the entry points. On a miss, `tracer` makes a `recording` of the call while it is watched.
`guards` and `specialisation` then write one flat function around the compiled program. Those load on first use.
"""

from tinygrad_de.jitting.function import jit

__all__ = ["jit"]
