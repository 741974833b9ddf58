"""Saved progress: versioned `.npz` archives with no pickle, replaced whole or not at all."""

import contextlib
import io
import os
import shutil
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

Content = TypeVar("Content")

# What zipfile, NumPy and a parser raise, depending on which byte is wrong.
_DAMAGE = (ValueError, TypeError, LookupError, EOFError, OSError, RuntimeError)


def pack(version: int, arrays: Mapping[str, Any]) -> bytes:
    """An archive of the arrays and their format's version."""
    stream = io.BytesIO()
    np.savez_compressed(stream, version=version, **arrays)
    return stream.getvalue()


def unpack(
    packed: bytes, version: int, parse: Callable[[Any], Content], file: Path, damaged: str
) -> Content:
    """What `parse` makes of a file's arrays. `damaged` ends the message if it cannot be read."""
    try:
        # NumPy would parse a member before its checksum is known, and may never reach that.
        if zipfile.ZipFile(io.BytesIO(packed)).testzip():
            raise ValueError("A checksum does not match.")
        with np.load(io.BytesIO(packed), allow_pickle=False) as archive:
            if (found := int(archive["version"])) == version:
                return parse(archive)
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{str(file)!r} is damaged, or is not {damaged}") from error
    raise ValueError(f"{str(file)!r} has format version {found}. Upgrade jaxtemporal.")


def replace_whole(file: Path, content: bytes) -> None:
    """A kill or a power cut at any moment leaves either the old file or the new one."""
    draft = file.with_name(file.name + ".draft")
    with draft.open("wb") as stream:
        if file.exists():
            shutil.copymode(file, draft)
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    draft.replace(file)
    # The new name is durable only once its folder is. Not every system can sync a folder.
    with contextlib.suppress(OSError):
        folder = os.open(file.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def locked(file: Path) -> Iterator[None]:
    """Wait for other writers of the file. The system frees the lock if its holder is killed."""
    # The file itself cannot carry the lock, since it is replaced.
    with file.with_name(file.name + ".lock").open("ab") as lock:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(lock.fileno(), msvcrt.LK_LOCK, 1)
        else:
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
