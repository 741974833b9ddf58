import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from support import KEY

import jaxtemporal as jt
from jaxtemporal.designs import Switchback
from jaxtemporal.estimators import MLE, SampleAverage
from jaxtemporal.sweeps import _running, _sweep
from jaxtemporal.sweeps._fingerprint import fingerprint

MODEL = jt.Model([[[0.5, 0.5], [0.75, 0.25]], [[0.25, 0.75], [0.5, 0.5]]], [[0, 1], [0, 2]])
ARGUMENTS = {
    "key": KEY,
    "models": MODEL,
    "designs": [Switchback(5), Switchback(10)],
    "estimators": SampleAverage(1),
    "steps": [100, 200],
    "replications": 8,
}


def sweep(save, **changes):
    return jt.sweep(**ARGUMENTS | changes, save=save)


@pytest.mark.parametrize("replications", [8, 3000])
def test_a_stop_at_any_write_costs_one_chunk_and_changes_nothing(
    tmp_path, monkeypatch, replications
):
    monkeypatch.setattr(_running, "_TILES_A_CHUNK", 2)
    launch, replace, launched, written = _running.launch, Path.replace, [], []
    monkeypatch.setattr(_running, "launch", lambda *args: launched.append(args) or launch(*args))
    expected = sweep(None, replications=replications)
    chunks = len(launched)

    def replace_or_die(draft, file):
        written.append(file)
        if len(written) == fatal:
            raise KeyboardInterrupt
        return replace(draft, file)

    monkeypatch.setattr(Path, "replace", replace_or_die)
    for fatal in range(1, max(chunks, 2) + 1):
        launched.clear(), written.clear()
        with pytest.raises(KeyboardInterrupt):
            sweep(tmp_path / str(fatal), replications=replications)
        assert sweep(tmp_path / str(fatal), replications=replications) == expected
        assert len(launched) == chunks + 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"key": jax.random.key(1)}, "random numbers"),
        ({"models": jt.Model(MODEL.transitions, MODEL.rewards, 1e-9)}, "models"),
        ({"designs": [Switchback(5), Switchback(10, "alternating")]}, "designs"),
        ({"estimators": MLE(), "steps": 100}, "estimators and steps"),
        ({"replications": 9}, "replications"),
        ({"start": 0}, "starting states"),
    ],
)
def test_a_different_sweep_is_refused_and_nothing_is_lost(tmp_path, changes, cause):
    sweep(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=f"a different sweep: it had other {cause}"):
        sweep(tmp_path, **changes)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


OWN_DESIGN = """
import functools, types, equinox, jax
from jaxtemporal.designs import Bernoulli

GLOBAL = {0}
class Plain:
    def __init__(self): self.value = {1}
def define(cell):
    class Own(Bernoulli):
        CONSTANT = {2}
        rule: object = equinox.field(static=True, repr=False)
        def __init__(self, rule): self.probability, self.rule = None, rule
        @property
        def period(self): return {3}
        def decide(self, step, state): return step // (GLOBAL + cell + {4}) + helper(step)
    return Own((Plain(), functools.partial(lambda a, b={5}: a, {6})))
helper = jax.jit(lambda step: step * {7})
design = define({8})
"""


def test_any_edit_to_a_users_design_changes_its_fingerprint():
    def fingerprint_of(numbers):
        namespace = {"__name__": "notebook"}
        exec(OWN_DESIGN.format(*numbers), namespace)
        return fingerprint(namespace["design"])

    assert fingerprint_of([5] * 9) == fingerprint_of([5] * 9)
    assert len({fingerprint_of(numbers) for numbers in 5 + np.eye(10, 9, dtype=int)}) == 10


def test_files_that_cannot_be_read_are_named(tmp_path):
    expected, file = sweep(tmp_path), tmp_path / "simulation-000001.npz"
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(ValueError, match=r"000001\.npz' is damaged"):
        sweep(tmp_path)
    np.savez(file, version=_running.VERSION + 1)
    with pytest.raises(ValueError, match="format version 3"):
        sweep(tmp_path)
    with pytest.raises(ValueError, match="must name a folder"):
        sweep(file)
    file.unlink()
    assert sweep(tmp_path) == expected


def test_format_version_1_opens_whole(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "version-1", tmp_path / "saved")
    monkeypatch.delattr(_running, "launch")
    table = sweep(tmp_path / "saved")
    assert len(table) == 4
    for row, sample in zip(table, table.samples, strict=True):
        assert row["bias"] == pytest.approx(sample.estimates.mean() - (1.2 - 0.4))
        assert row["sd"] == pytest.approx(sample.estimates.std(ddof=1))


def test_an_unused_option_leaves_a_saved_sweep_valid():
    """These fingerprints are from before the designs took constraints."""
    assert fingerprint(jt.designs.Oracle()).startswith("7bab94e71985921f")
    assert fingerprint(jt.designs.Online()).startswith("f1f79982ec8891f0")
    capped = [jt.designs.Oracle(constraints=jt.Constraints(max_treated=cap)) for cap in (0.2, 0.3)]
    assert len({fingerprint(design) for design in [jt.designs.Oracle(), *capped]}) == 3
    names = _sweep._named([jt.designs.Online(), capped[0]], jt.designs.Design, "designs")
    assert list(names) == ["Online()", "Oracle(constraints=Constraints(max_treated=0.2))"]
