"""NumPy and CuPy behind one interface, looked up by device name."""

import re

from tinygrad_de.backends.base import Array, Backend
from tinygrad_de.backends.cpu import NumPyBackend
from tinygrad_de.backends.cuda import CuPyBackend, linalg_errors

__all__ = ["LOADED", "Array", "Backend", "device_of", "get_backend", "linalg_errors", "move"]

LOADED: dict[str, Backend] = {"cpu": NumPyBackend()}


def get_backend(device: str) -> Backend:
    """Return the backend of "cpu", "cuda" or "cuda:N". "cuda:0" is spelled "cuda" from here on."""
    match = re.fullmatch(r"cuda(?::(\d+))?", device) if isinstance(device, str) and device not in LOADED else None
    if match:
        index = int(match[1] or 0)
        device = f"cuda:{index}" if index else "cuda"
        if device not in LOADED:
            LOADED[device] = CuPyBackend(device, index)
    if device not in LOADED:
        raise ValueError(f"unknown device {device!r}: use 'cpu', 'cuda' or 'cuda:N'")
    return LOADED[device]


def device_of(array: Array) -> str:
    """Name the device that holds an array."""
    device = array.device
    if isinstance(device, str):
        return device
    return f"cuda:{device.id}" if device.id else "cuda"


def move(array: Array, device: str) -> Array:
    """Return the array on `device`, going through host memory. The result may share its memory."""
    source, target = get_backend(device_of(array)), get_backend(device)
    return array if source is target else target.from_host(source.to_host(array))
