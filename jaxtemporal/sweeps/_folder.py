"""A sweep's progress on disk: one `.npz` file a simulation, replaced whole after every chunk."""

import json
import os
import zipfile
from pathlib import Path

import numpy as np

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
        """A kill at any moment leaves either the old file or the new one."""
        file = self.path / f"simulation-{number:06}.npz"
        draft = file.with_suffix(".draft")
        about = {"version": VERSION, "number": number, "sweep": json.dumps(self.identity)}
        with draft.open("wb") as stream:
            np.savez(stream, **about, **record._asdict())  # type: ignore[arg-type]
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)

    def _read_file(self, file: Path) -> tuple[int, Record]:
        try:
            with np.load(file, allow_pickle=False) as archive:
                version = int(archive["version"])
                if version == VERSION:
                    number, identity = int(archive["number"]), json.loads(str(archive["sweep"]))
                    record = Record(*(archive[name] for name in Record._fields))
        except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(
                f"{str(file)!r} is damaged, or is not a sweep's file. Move it away, and that "
                "simulation alone will run again."
            ) from error
        if version != VERSION:
            raise ValueError(f"{str(file)!r} has format version {version}. Upgrade jaxtemporal.")
        if differing := [name for name, own in self.identity.items() if identity.get(name) != own]:
            raise ValueError(
                f"{str(self.path)!r} holds a different sweep: it had other "
                f"{' and '.join(differing)}. Save this one in another folder."
            )
        return number, record
