"""The file of a checkpoint: safetensors, with a JSON header that gives the format's version and checksums."""

import functools
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # Importing it also lets safetensors read bfloat16.
import numpy as np
import safetensors.numpy

from tinygrad_de.files.atomic import FilePath, write_atomically

FORMAT_VERSION = 2
OWN = "tinygrad_de"  # The metadata key, and with "/" the start of the name of every tensor that is not the model's.

# The library's reader for NumPy lacks these.
_FLOAT8 = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
_UNUSABLE = ("C64", "F4", "F6_E2M3", "F6_E3M2")


class CheckpointError(ValueError):
    """A file is damaged, is not a checkpoint, is too new, or does not fit what it is loaded into."""


def write(path: FilePath, header: Mapping[str, Any], arrays: dict[str, np.ndarray]) -> None:
    header = {"version": FORMAT_VERSION, **header}
    text = json.dumps({**header, "checksums": _checksums(header, arrays)})
    write_atomically(path, safetensors.numpy.save(arrays, {OWN: text}))


@contextmanager
def opened(path: FilePath) -> Iterator[tuple[dict[str, Any], dict[str, np.ndarray]]]:
    """The header and all tensors, verified. An error in the block, which makes sense of them, is the file's too."""
    open(path, "rb").close()  # Python's errors for a missing or unreadable file are clearer than the library's.
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            header = json.loads(metadata[OWN]) if OWN in metadata else {"version": 1, "model": True}
            if header["version"] not in range(1, FORMAT_VERSION + 1):
                raise CheckpointError(
                    f"load: {path} has format version {header['version']}, and this release reads versions 1 to "
                    f"{FORMAT_VERSION}. Upgrade tinygrad_de"
                )
            arrays = _tensors(path, file)
        if header["version"] > 1 or header.get("checksums"):
            _verify(path, header, arrays)
        yield header, arrays
    except (CheckpointError, OSError, MemoryError):
        raise
    except Exception as error:
        raise CheckpointError(
            f"load: {path} is truncated, damaged or not a safetensors file ({error}). Files from torch.save are "
            "pickles, which are never opened: convert them with safetensors.torch.save_file"
        ) from error


def _tensors(path: FilePath, file: Any) -> dict[str, np.ndarray]:
    raw = functools.cache(lambda: dict(safetensors.deserialize(Path(path).read_bytes())))  # type: ignore[no-untyped-call]
    arrays = {}
    for key in file.keys():  # noqa: SIM118 (not a dict)
        kind = file.get_slice(key).get_dtype()
        if kind in _UNUSABLE:
            raise CheckpointError(f"load: in {path}, {key} has the type {kind}, which no tensor holds. Use real floats")
        if kind in _FLOAT8:
            arrays[key] = np.frombuffer(raw()[key]["data"], _FLOAT8[kind]).reshape(raw()[key]["shape"])
        else:
            arrays[key] = file.get_tensor(key)
    return arrays


def _checksums(header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    fields = {name: value for name, value in header.items() if name != "checksums"}
    tensors = {}
    for key, array in arrays.items():
        described = zlib.crc32(f"{array.dtype.name}{list(array.shape)}".encode())
        stored = array.byteswap() if array.dtype.byteorder == ">" else array
        tensors[key] = zlib.crc32(np.ravel(stored).view(np.uint8).data, described)
    return {"header": zlib.crc32(json.dumps(fields).encode()), "tensors": tensors}


def _verify(path: FilePath, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    saved, found = header["checksums"], _checksums(header, arrays)
    if saved != found:
        changed = sorted({key for key, _ in saved["tensors"].items() ^ found["tensors"].items()})
        what = f"the tensor {changed[0]}" if changed else "its header"
        raise CheckpointError(f"load: {path} is damaged: {what} does not match its checksum. Use another copy")
