"""A sweep's progress on disk: one `.npz` file a simulation, replaced whole after every chunk."""

import json
import os
from pathlib import Path
from typing import Any

from .._base import pack, replace_whole, unpack
from ._record import Record

VERSION = 1


class Folder:
    """The files of one sweep, which `identity` describes with a digest for each argument."""

    def __init__(self, path: str | os.PathLike[str], identity: dict[str, str]) -> None:
        self.path, self.identity = Path(path).expanduser(), identity

    def read(self) -> dict[int, Record]:
        """What has been saved, by simulation. Refuses the files of any other sweep."""
        if self.path.is_file():
            raise ValueError(f"save must name a folder, but {str(self.path)!r} is a file.")
        self.path.mkdir(parents=True, exist_ok=True)
        return dict(map(self._read_file, sorted(self.path.glob("simulation-*.npz"))))

    def write(self, number: int, record: Record) -> None:
        arrays = {"number": number, "sweep": json.dumps(self.identity), **record._asdict()}
        replace_whole(self.path / f"simulation-{number:06}.npz", pack(VERSION, arrays))

    def _read_file(self, file: Path) -> tuple[int, Record]:
        damaged = "a sweep's file. Move it away, and that simulation alone will run again."
        number, identity, record = unpack(file.read_bytes(), VERSION, _parse, file, damaged)
        if differing := [name for name, own in self.identity.items() if identity.get(name) != own]:
            raise ValueError(
                f"{str(self.path)!r} holds a different sweep: it had other "
                f"{' and '.join(differing)}. Save this one in another folder."
            )
        return number, record


def _parse(archive: Any) -> tuple[int, dict[str, str], Record]:
    record = Record(*(archive[name] for name in Record._fields))
    return int(archive["number"]), json.loads(str(archive["sweep"])), record
