"""What is fixed when an experiment starts, and its file. docs/live.md describes the format.

A file holds no code and names none to import. If the design is a subclass of `Online` with fields
or methods of its own, the file only describes it, and whoever loads the file must supply it.
"""

import dataclasses
import hashlib
import inspect
import json
import math
import os
from collections.abc import Hashable, Iterable, Mapping, Set
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._base import as_count, check_fields, locked, pack, replace_whole, unpack
from ..designs import Online, StatefulDesign, has_rule
from ..markov import Tally
from ..optimal import Constraints
from ._snapshot import BLOCK_STEPS, Batch, History, Snapshot

VERSION = 1
# So that a mistyped count is refused before its labels are listed.
_MOST_LABELS = 100_000
# In a message.
_MOST_SHOWN = 6

Labels = int | Iterable[Hashable]


class Numbering:
    """The user's labels for states or arms, which JSON must hold. A count n means 0 to n − 1."""

    def __init__(self, given: Labels, kind: str, least: int) -> None:
        self.kind = kind
        if isinstance(given, str | bytes | Set):
            raise ValueError(f"{kind}s must be a count or an ordered list, not {given!r}.")
        if not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
            given = range(as_count(given, f"{kind}s", least, _MOST_LABELS))
        self.names = tuple(map(self._plain, given))
        as_count(len(self.names), f"The number of {kind}s", least, _MOST_LABELS)
        self._numbers = {name: number for number, name in enumerate(self.names)}
        for number, name in enumerate(self.names):
            if self._numbers[name] != number:
                raise ValueError(f"The {kind} {name!r} is listed twice.")

    def __len__(self) -> int:
        return len(self.names)

    def __str__(self) -> str:
        shown = list(map(repr, self.names))
        if len(shown) > _MOST_SHOWN:
            shown[_MOST_SHOWN - 2 : -1] = ["..."]
        return ", ".join(shown)

    def number(self, label: object) -> int:
        """The label's place in the list."""
        try:
            return self._numbers[label if type(label) in (int, str) else self._plain(label)]
        except (KeyError, ValueError):
            raise ValueError(
                f"{label!r} is not one of this experiment's {self.kind}s, which are {self}."
            ) from None

    def _plain(self, label: object) -> Hashable:
        """The label as it will come back from a file."""
        if hasattr(label, "tolist"):
            label = label.tolist()
        if isinstance(label, tuple | list):
            return tuple(map(self._plain, label))
        if isinstance(label, str | int) or (isinstance(label, float) and math.isfinite(label)):
            return label
        raise ValueError(
            f"Label each {self.kind} with text, a finite number or a tuple of them, not {label!r}."
        )


class Settings(NamedTuple):
    """What is fixed when an experiment starts."""

    states: Numbering
    arms: Numbering
    seed: int
    design: Online

    @staticmethod
    def checked(states: Labels, arms: Labels, seed: int, design: Online) -> "Settings":
        _check_design(design)
        seed = as_count(seed, "seed", 0, 2**64 - 1)
        return Settings(Numbering(states, "state", 1), Numbering(arms, "arm", 2), seed, design)


def _check_design(design: Online) -> None:
    if not isinstance(design, Online):
        raise TypeError(f"design must be a jaxtemporal.designs.Online(...), not {design!r}.")
    if has_rule(design) or isinstance(design, StatefulDesign):
        raise TypeError(
            "A live experiment draws every arm from a table, and keeps only a tally. So its design "
            f"cannot have its own decide or be a StatefulDesign, as {type(design).__name__} does."
        )
    if design.family is not None:
        raise TypeError("A live experiment takes no family, since its file could not hold one.")
    check_fields(design)


def _describe(design: Online) -> dict[str, Any]:
    """Its fields as JSON holds them, and its class's name if plain `Online` cannot stand in."""

    def plain(value: object) -> object:
        if hasattr(value, "tolist"):
            return value.tolist()
        # A function, or a member of an enumeration, is known by its name.
        return getattr(value, "__name__", getattr(value, "name", type(value).__name__))

    fields = dataclasses.asdict(design)
    overrides = any(
        getattr(type(design), name) is not method
        for name, method in inspect.getmembers(Online, inspect.isfunction)
        if not name.startswith("__")
    )
    is_extended = len(fields) > len(dataclasses.fields(Online))
    del fields["family"]
    if overrides or is_extended:
        # Releases that know only `Online` cannot build one from these keys, so they refuse it.
        fields = {"class": type(design).__name__, "fields": fields}
    return json.loads(json.dumps(fields, default=plain, skipkeys=True))


class Files:
    """One experiment's reads and writes. It replaces only a file that it has itself seen."""

    def __init__(self) -> None:
        self._digests: dict[Path, tuple[bytes | None, ...]] = {}

    def read(
        self, path: str | os.PathLike[str], design: Online | None
    ) -> tuple[Settings, Snapshot]:
        file = _resolved(path)
        if not file.exists():
            raise FileNotFoundError(f"There is no experiment at {str(file)!r}. Start one first.")
        packed = file.read_bytes()
        self._digests[file] = (_digest(packed),)
        damaged = "an experiment's file. Load another copy."
        settings, snapshot, saved = unpack(packed, VERSION, _parse, file, damaged)
        if design is None and "class" in saved:
            raise ValueError(
                f"{str(file)!r} ran the design {saved['class']}, whose code no file holds. Load it "
                f"in Python with Experiment.load(path, design=...). Its fields: {saved['fields']}."
            )
        if design is not None:
            _check_design(design)
            if (given := _describe(design)) != saved:
                raise ValueError(f"{str(file)!r} ran the design {saved}, not {given}.")
            settings = settings._replace(design=design)
        return settings, snapshot

    def write(self, path: str | os.PathLike[str], settings: Settings, snapshot: Snapshot) -> None:
        file, packed = _resolved(path), pack(VERSION, _arrays(settings, snapshot))
        if not file.parent.is_dir():
            raise FileNotFoundError(f"There is no folder {str(file.parent)!r} to save in.")
        with locked(file):
            present = _digest(file.read_bytes()) if file.exists() else None
            if present and file not in self._digests:
                raise FileExistsError(
                    f"{str(file)!r} already exists. Go on with it, or choose another name."
                )
            if present and present not in self._digests[file]:
                raise FileExistsError(
                    f"Another writer has changed {str(file)!r} since it was read, so nothing was "
                    "saved. Load it and try again, or save under another name."
                )
            # If the write is interrupted, the file may be either the old one or the new.
            self._digests[file] = present, _digest(packed)
            replace_whole(file, packed)
            self._digests[file] = self._digests[file][1:]


def _resolved(path: str | os.PathLike[str]) -> Path:
    file = Path(path).expanduser().resolve()
    if file.is_dir():
        raise IsADirectoryError(f"{str(file)!r} is a folder. An experiment is saved as one file.")
    return file


def _digest(packed: bytes) -> bytes:
    return hashlib.sha256(packed).digest()


def _arrays(settings: Settings, snapshot: Snapshot) -> dict[str, Any]:
    tally, batches, _ = snapshot.history
    about = {
        "states": settings.states.names,
        "arms": settings.arms.names,
        "seed": settings.seed,
        "design": _describe(settings.design),
        "next_update": snapshot.next_update,
        "assignments": snapshot.assignments,
        "pending": snapshot.pending,
        "buffer": snapshot.buffer,
    }
    return {
        "experiment": json.dumps(about).encode(),
        "probabilities": snapshot.table,
        "counts": tally.counts,
        "mean": tally.mean,
        "spread": tally.spread,
        "batch_counts": np.array([batch.counts for batch in batches], np.int32),
        "batch_earned": np.array([batch.earned for batch in batches], float),
    }


def _parse(archive: Mapping[str, Any]) -> tuple[Settings, Snapshot, dict[str, Any]]:
    """Also the design's description. If that is of a subclass, `Online()` holds its place."""
    about = json.loads(archive["experiment"].item())
    saved, design = about["design"], Online()
    if "class" not in saved:
        limits = saved["constraints"]
        design = Online(**saved | {"constraints": limits and Constraints(**limits)})
    settings = Settings.checked(about["states"], about["arms"], about["seed"], design)
    cells = len(settings.arms), len(settings.states)
    edges = *cells, cells[1]
    tally = Tally(*(archive[name].reshape(edges) for name in ("counts", "mean", "spread")))
    counts, earned = archive["batch_counts"], archive["batch_earned"]
    batches = tuple(map(Batch, counts.reshape(-1, *edges), earned.reshape(-1, *cells)))
    history = History(tally, batches, int(tally.counts.sum()))
    buffer, pending = tuple(map(tuple, about["buffer"])), about["pending"]
    if history.steps != counts.sum() or len(buffer) >= BLOCK_STEPS:
        raise ValueError("The tally, its batches and the buffer disagree.")
    table = archive["probabilities"].reshape(cells)
    counters = about["next_update"], about["assignments"]
    return settings, Snapshot(history, buffer, table, *counters, pending and tuple(pending)), saved
