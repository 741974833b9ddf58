"""Limits on memory, read from a made-up tree of Linux's files."""

import pytest
from support import KEY

import jaxtemporal as jt
from jaxtemporal._backend import _memory, free_memory

MB = 10**6
V1 = "4:memory:{}\n3:cpu:/other\n0::/\n", "cgroup cgroup rw,memory", "total_", str(2**63 - 4096)
V2 = "0::{}\n", "cgroup2 cgroup2 rw", "", "max"


@pytest.mark.parametrize(
    ("group", "root", "limited"),
    [("/", "/", ""), ("/pod/job", "/", "pod"), ("/pod/job", "/", "pod/job"), ("/pod", "/pod", "")],
)
@pytest.mark.parametrize("version", [V1, V2], ids=["v1", "v2"])
def test_a_containers_limit_is_respected(tmp_path, monkeypatch, version, group, root, limited):
    line, kind, prefix, unlimited = version
    limit, usage = "memory.max", "memory.current"
    if version is V1:
        limit, usage = "memory.limit_in_bytes", "memory.usage_in_bytes"
    mount = tmp_path / "mount"
    (tmp_path / "cgroup").write_text(line.format(group))
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 {root} {mount} rw shared:9 - {kind}\n")
    for folder in mount, mount / "pod", mount / "pod/job":
        folder.mkdir()
        (folder / limit).write_text(f"{100 * MB if folder == mount / limited else unlimited}\n")
        (folder / usage).write_text(f"{90 * MB}\n")
        (folder / "memory.stat").write_text(f"anon {60 * MB}\n{prefix}inactive_file {30 * MB}\n")
    monkeypatch.setattr(_memory, "_PROCESS", tmp_path)
    assert free_memory() == 40 * MB
    with pytest.raises(MemoryError):
        jt.sample_path(KEY, jt.models.queue(5), jt.designs.Bernoulli(), steps=3_000_000)


def test_without_those_files_the_hosts_memory_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(_memory, "_PROCESS", tmp_path)
    assert free_memory() > 100 * MB
