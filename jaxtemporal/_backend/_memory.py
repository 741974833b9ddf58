"""The host's free memory, within the limits of a container or a batch job (Linux's cgroups)."""

import contextlib
import functools
from pathlib import Path, PurePosixPath

import psutil

_PROCESS = Path("/proc/self")
# For each version's file system: the files of the limit and the usage, and the statistics' prefix.
_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def free_host_memory() -> int:
    memory = psutil.virtual_memory()
    free = memory.available
    for folder, kind in _groups(_PROCESS):
        limit_file, usage_file, prefix = _FILES[kind]
        # A group without a limit lacks the file, or says "max".
        with contextlib.suppress(OSError, ValueError):
            if (limit := int((folder / limit_file).read_bytes())) < memory.total:
                usage = int((folder / usage_file).read_bytes())
                free = min(free, max(limit - usage + _cached(folder, prefix), 0))
    return free


def _cached(folder: Path, prefix: str) -> int:
    """Bytes of files that count as used, but that the kernel gives up when memory is short."""
    with contextlib.suppress(OSError):
        stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        return sum(int(stats.get(f"{prefix}{name}_file", 0)) for name in ("active", "inactive"))
    return 0


@functools.cache
def _groups(process: Path) -> list[tuple[Path, str]]:
    """The folders of the process's memory groups and their ancestors, whose limits all apply."""
    try:
        groups, mounts = (
            (process / name).read_text(errors="replace").splitlines()
            for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return []
    paths = {}
    for _, controllers, path in (line.split(":", 2) for line in groups):
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    folders = []
    for fields in map(str.split, mounts):
        root, place, kind = fields[3], Path(fields[4]), fields[fields.index("-") + 1]
        if kind in paths and (kind == "cgroup2" or "memory" in fields[-1].split(",")):
            # A container may see only its own group, at the top of the mount.
            inner = paths[kind].relative_to(
                root if paths[kind].is_relative_to(root) else paths[kind]
            )
            folders += [(place / each, kind) for each in (inner, *inner.parents)]
    return [(folder, kind) for folder, kind in folders if (folder / _FILES[kind][0]).exists()]
