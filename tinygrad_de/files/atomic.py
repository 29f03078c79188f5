"""Replacing a file so that a crash at any moment leaves the old content or the new, and nothing in between."""

import contextlib
import errno
import glob
import os
import shutil
import sys
import time
from pathlib import Path
from typing import TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]

_ABANDONED_AFTER_SECONDS = 600


def write_atomically(path: FilePath, content: bytes) -> None:
    """Write beside `path`, flush to the disk, and rename. Missing folders are made, and symbolic links followed."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it exists and is not a regular file. Give the name of a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name[:50]}."
    _remove_abandoned(target.parent, prefix)
    partial = target.with_name(f"{prefix}{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(content)
            file.flush()
            _flush(file.fileno())
        partial.replace(target)
    except OSError as error:
        error.add_note(f"{path} was not written. If it existed, it is unchanged.")
        raise
    finally:
        partial.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # This makes the rename outlast a power cut, where a folder can be flushed.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            _flush(folder)
        finally:
            os.close(folder)


def _flush(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, fsync stops at the drive's own cache.
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):  # Network drives lack it.
                raise


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Delete what killed writers left behind. A recent file may belong to one that is still at work."""
    for partial in folder.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 16}.partial"):
        with contextlib.suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                partial.unlink()
