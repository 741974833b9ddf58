"""Saved progress: versioned `.npz` archives with no pickle, replaced whole or not at all."""

import contextlib
import io
import os
import shutil
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.lib.npyio import NpzFile

Content = TypeVar("Content")

# What zipfile, NumPy and `parse` raise on a damaged file, depending on which byte is wrong.
_DAMAGE = (ValueError, TypeError, LookupError, EOFError, OSError, RuntimeError)


def pack(version: int, arrays: Mapping[str, Any]) -> bytes:
    """An archive of the arrays and their format's version."""
    stream = io.BytesIO()
    np.savez_compressed(stream, version=version, **arrays)
    return stream.getvalue()


def unpack(
    packed: bytes, version: int, parse: Callable[[NpzFile], Content], file: Path, damaged: str
) -> Content:
    """What `parse` makes of a file of this version or an earlier one.

    `damaged` ends the message if it cannot be read.
    """
    try:
        # NumPy parses a member before its checksum is tested, and may stop short of the test.
        if zipfile.ZipFile(io.BytesIO(packed)).testzip():
            raise ValueError("A checksum does not match.")
        with np.load(io.BytesIO(packed), allow_pickle=False) as archive:
            if 1 <= (found := int(archive["version"])) <= version:
                return parse(archive)
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{str(file)!r} is damaged, or is not {damaged}") from error
    raise ValueError(f"{str(file)!r} has format version {found}. Upgrade jaxtemporal.")


def replace_whole(file: Path, content: bytes) -> None:
    """Write a file so that a kill or a power cut leaves either its old content or the new."""
    draft = file.with_name(file.name + ".draft")
    try:
        with draft.open("wb") as stream:
            if file.exists():
                shutil.copymode(file, draft)
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    except BaseException as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError):
            # A failed write names no file, and a failed open names the draft.
            raise OSError(error.errno, error.strerror or str(error), str(file)) from error
        raise
    # The new name is durable only once its folder is. Not every system can sync a folder.
    with contextlib.suppress(OSError):
        folder = os.open(file.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def locked(file: Path) -> contextlib.AbstractContextManager[object]:
    """Wait for other writers of the file. The system frees the lock if its holder is killed."""
    from filelock import FileLock  # slow to import, and needed only to save

    # The file itself cannot carry the lock, since it is replaced. The lock file must stay: if it
    # were deleted, a waiting writer and a new one could each lock a different file.
    return FileLock(f"{file}.lock", preserve_lock_file=True, fallback_to_soft=False)
