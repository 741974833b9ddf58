"""An experiment's file. docs/live.md describes the format."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._base import as_count, locked, pack, replace_whole, unpack
from ..designs import Online
from ..markov import Tally
from ..optimal import Constraints
from ._history import BLOCK_STEPS, Batch, History
from ._labels import Labels
from ._progress import Progress

VERSION = 1


class Settings(NamedTuple):
    """What is fixed when an experiment starts."""

    states: Labels
    arms: Labels
    seed: int
    design: Online

    @staticmethod
    def checked(states: Any, arms: Any, seed: Any, design: Any) -> "Settings":
        if type(design) is not Online:
            raise TypeError(f"design must be a jaxtemporal.designs.Online(...), not {design!r}.")
        seed = as_count(seed, "seed", 0, 2**64 - 1)
        return Settings(Labels(states, "state", 1), Labels(arms, "arm", 2), seed, design)


class Files:
    """One experiment's reads and writes. It replaces only a file that it has itself seen."""

    def __init__(self) -> None:
        self._digests: dict[Path, tuple[bytes | None, ...]] = {}

    def read(self, path: str | os.PathLike[str]) -> tuple[Settings, Progress]:
        file = _resolved(path)
        if not file.exists():
            raise FileNotFoundError(f"There is no experiment at {str(file)!r}. Start one first.")
        packed = file.read_bytes()
        self._digests[file] = (_digest(packed),)
        return unpack(packed, VERSION, _parse, file, "an experiment's file. Load another copy.")

    def write(self, path: str | os.PathLike[str], settings: Settings, progress: Progress) -> None:
        file, packed = _resolved(path), pack(VERSION, _arrays(settings, progress))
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
            # An interrupted write leaves either.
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


def _arrays(settings: Settings, progress: Progress) -> dict[str, Any]:
    tally, batches, _ = progress.history
    about = {
        "states": settings.states.names,
        "arms": settings.arms.names,
        "seed": settings.seed,
        "design": dataclasses.asdict(settings.design),
        "next_update": progress.next_update,
        "assignments": progress.assignments,
        "pending": progress.pending,
        "buffer": progress.buffer,
    }
    return {
        "experiment": json.dumps(about).encode(),
        "probabilities": progress.table,
        "counts": tally.counts,
        "mean": tally.mean,
        "spread": tally.spread,
        "batch_counts": np.array([batch.counts for batch in batches], np.int32),
        "batch_earned": np.array([batch.earned for batch in batches], float),
    }


def _parse(archive: Any) -> tuple[Settings, Progress]:
    about = json.loads(archive["experiment"].item())
    limits = about["design"].pop("constraints")
    design = Online(constraints=limits and Constraints(**limits), **about["design"])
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
    return settings, Progress(history, buffer, table, *counters, pending and tuple(pending))
