"""Exchanging tensors with other libraries: DLPack, and a backend for einops."""

import functools
import sys
from typing import Any

import numpy as np

from tinygrad_de.arrays import joining, products, shaping
from tinygrad_de.backends import get_backend
from tinygrad_de.engine.dtypes import FLOAT32, as_dtype
from tinygrad_de.engine.modes import current_mode
from tinygrad_de.engine.tensor import Tensor, read, wrap
from tinygrad_de.engine.tracing import Symbol, TraceError

_CPU, _CUDA, _PINNED = 1, 2, 3  # DLPack's device types.


def dlpack(self: Tensor, *, copy: bool | None = None, **options: Any) -> Any:
    """`Tensor.__dlpack__`. The consumer gets a copy: it could write to it, and graphs rely on values never changing."""
    value = read(self)
    if type(value) is Symbol:
        value = value.lent("DLPack export")
    if copy is False:
        raise BufferError("DLPack export: a Tensor never shares its memory. Leave out copy=False")
    if self.requires_grad and current_mode().recording:
        raise BufferError("DLPack export would silently drop this tensor's gradient. Export its .detach()")
    # CuPy makes the consumer wait for the current device's stream, so the export too runs on the tensor's device.
    capsules: list[Any] = []
    get_backend(self.device).run(lambda xp: capsules.append(value.copy(order="C").__dlpack__(**options)))
    return capsules[0]


def dlpack_device(self: Tensor) -> tuple[int, int]:
    """`Tensor.__dlpack_device__`."""
    return (_CPU, 0) if self.device == "cpu" else (_CUDA, int(self.device.partition(":")[2] or 0))


def from_dlpack(x: Any, /) -> Tensor:
    """A copy of a PyTorch, JAX, NumPy or CuPy array, on the device that holds it. float16 becomes float32.

    >>> from_dlpack(np.arange(3))
    Tensor([0, 1, 2])
    """
    if not hasattr(x, "__dlpack_device__"):
        raise TypeError(f"from_dlpack: got {type(x).__name__}. Pass the array itself, which has a __dlpack__ method")
    if (trace := current_mode().trace) is not None:
        raise TraceError(f"from_dlpack: {trace.purpose} cannot see another library's array change. Convert it outside")
    kind, index = x.__dlpack_device__()
    if kind not in (_CPU, _CUDA, _PINNED):
        raise BufferError(f"from_dlpack: device type {kind} is not supported. Move the array to the CPU or a CUDA GPU")

    def own_copy(xp: Any) -> Any:
        shared = xp.from_dlpack(x)
        dtype = FLOAT32 if shared.dtype == np.float16 else as_dtype(shared.dtype, "from_dlpack")
        return shared.astype(dtype, order="C")

    return wrap(get_backend(f"cuda:{index}" if kind == _CUDA else "cpu").run(own_copy))


class _EinopsOperations:
    """What an einops backend needs beyond its defaults."""

    framework_name = "tinygrad_de"

    def is_appropriate_type(self, x: object) -> bool:
        return isinstance(x, Tensor)

    def is_float_type(self, x: Tensor) -> bool:
        return x.dtype.kind == "f"

    def add_axis(self, x: Tensor, position: int) -> Tensor:
        return shaping.expand_dims(x, position)

    def tile(self, x: Tensor, repeats: tuple[int, ...]) -> Tensor:
        return joining.tile(x, repeats)

    def stack_on_zeroth_dimension(self, tensors: list[Tensor]) -> Tensor:
        return joining.stack(tensors)

    def concat(self, tensors: list[Tensor], axis: int) -> Tensor:
        return joining.concatenate(tensors, axis)

    def einsum(self, pattern: str, *operands: Tensor) -> Tensor:
        return products.einsum(pattern, *operands)


@functools.cache  # Also keeps the class alive: einops finds it among the subclasses of `base`, which are weak.
def _einops_backend(base: type) -> type:
    return type("TinygradDeBackend", (_EinopsOperations, base), {})


class _EinopsWatcher:
    """An import finder that finds nothing. It only sees einops being imported, so that we need not import it."""

    @staticmethod
    def find_spec(name: str, *_: object, **__: object) -> None:
        if name.startswith("einops.") and (
            base := getattr(sys.modules.get("einops._backends"), "AbstractBackend", None)
        ):
            _einops_backend(base)


if "einops" in sys.modules:
    _EinopsWatcher.find_spec("einops._backends")
else:
    sys.meta_path.insert(0, _EinopsWatcher)
