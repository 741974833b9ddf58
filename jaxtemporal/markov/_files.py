"""Model files: JSON or NumPy's .npz, holding the arguments of `Model` by name."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from .._backend import check_memory
from ._model import Model

_VERSION = 1
_REQUIRED, _OPTIONAL = ("transitions", "rewards"), ("reward_variance", "successors", "version")
# Parsed JSON takes several times the room of its text.
_BYTES_A_CHARACTER = 12


def load_model(path: str | os.PathLike[str]) -> Model:
    """Read a .json or .npz file of `transitions`, `rewards`, and optionally `reward_variance`.

    With `successors` too it is a sparse model, whose `transitions` are their probabilities.
    """
    file = Path(path)
    readers = {".json": _read_json, ".npz": _read_npz}
    try:
        if file.suffix.lower() not in readers:
            raise ValueError("A model file's name must end in .json or .npz.")
        fields = _arguments(readers[file.suffix.lower()](file))
        if "successors" not in fields:
            return Model(**fields)
        return Model.from_successors(probabilities=fields.pop("transitions"), **fields)
    except (ValueError, zipfile.BadZipFile, RecursionError) as error:
        raise ValueError(f"{file}: {error}") from None


def _read_json(file: Path) -> list[tuple[str, Any]]:
    check_memory(_BYTES_A_CHARACTER * file.stat().st_size, str(file), "Save it as .npz.")
    # Objects become tuples of pairs, so that a repeated key is seen.
    pairs = json.loads(file.read_bytes(), object_pairs_hook=tuple)
    if not isinstance(pairs, tuple):
        raise ValueError('The file must hold one object: {"transitions": ..., "rewards": ...}.')
    return list(pairs)


def _read_npz(file: Path) -> list[tuple[str, Any]]:
    with zipfile.ZipFile(file) as packed:
        unpacked = sum(member.file_size for member in packed.infolist())
    check_memory(unpacked, str(file), "Use fewer states.")
    with np.load(file, allow_pickle=False) as archive:
        return [(name, _widened(array)) for name, array in archive.items()]


def _widened(array: np.ndarray) -> np.ndarray:
    """A file's precision should not lower the solvers'."""
    return array.astype(float, copy=False) if array.dtype.kind == "f" else array


def _arguments(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for written, value in pairs:
        name = written.strip().lower()
        if name in fields:
            raise ValueError(f"{name!r} is given twice.")
        fields[name] = value
    if not np.array_equal(version := fields.pop("version", _VERSION), _VERSION):
        raise ValueError(f"The file has format version {version}; this release reads {_VERSION}.")
    expected = f"A model file has {' and '.join(_REQUIRED)}, and may have {', '.join(_OPTIONAL)}."
    for name in fields:
        if name not in _REQUIRED + _OPTIONAL:
            raise ValueError(f"{name!r} is not known. {expected}")
    for name in _REQUIRED:
        if name not in fields:
            raise ValueError(f"{name!r} is missing. {expected}")
    return fields
