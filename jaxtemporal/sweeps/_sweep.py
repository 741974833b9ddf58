"""Every design and estimator, on every model, at every horizon."""

import functools
import math
import os
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm import tqdm

from .._backend import check_memory, is_eager
from .._base import as_count
from ..designs import Design
from ..estimators import MLE, Estimator, check_estimator
from ..markov import Model, System
from ..simulation import check_key
from . import _hosts
from ._chunks import Request, run_group
from ._folder import Folder
from ._grid import Simulation, as_horizons, count_rows, group_by_shape, named, plan_simulations
from ._identity import digest
from ._record import Record
from ._table import NAMES, Sample, Table
from ._truth import exact_truth, simulated_truth


def sweep(
    key: PRNGKeyArray,
    models: Any,
    designs: Any,
    estimators: Any = None,
    *,
    steps: Any = 100_000,
    replications: int = 1024,
    start: Any = None,
    save: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Table:
    """Score each combination over many runs, in memory that does not grow with their number.

    Designs share their random numbers. Estimators share one simulation, and so do horizons unless
    the design depends on them or the system is a `Simulator`, whose true effect is simulated too.
    For a fixed design, a row sums up the very runs that `simulate` gives with the same key. The
    work is spread over all devices, and over all processes joined by `jax.distributed`.

    Args:
        key: a JAX random key.
        models: one model or simulator, a list, a stack made by `jax.vmap`, or a dict of them.
        designs: one design, a list or a dict.
        estimators: one estimator, a list or a dict; `MLE()` by default.
        steps: one horizon, or several, which are rounded to whole numbers.
        replications: the number of runs behind each row.
        start: as in `simulate`.
        save: a folder in which to keep progress. The same call goes on from where it stopped.
        progress: whether to show a progress bar.

    >>> from jaxtemporal import designs, models
    >>> windows = {window: designs.Switchback(window) for window in (10, 100)}
    >>> table = sweep(jax.random.key(0), models.queue(10), windows, steps=[1e4, 1e5])
    >>> print(f"{table.where(design=100, steps=100_000)[0]['rmse']:.1f}")
    0.1
    """
    check_key(key)
    models, designs = named(models, System, "models"), named(designs, Design, "designs")
    estimators = named(MLE() if estimators is None else estimators, Estimator, "estimators")
    if not is_eager(key, [list(each.values()) for each in (models, designs, estimators)]):
        raise ValueError("sweep cannot run under jit, vmap or grad. Use simulate there.")
    for estimator in estimators.values():
        check_estimator(estimator)
    horizons, replications = as_horizons(steps), as_count(replications, "replications")
    rows = count_rows(models, designs, estimators, horizons)
    check_memory(
        Record.bytes_a_row(replications) * rows, f"{rows:,} rows", "Sweep fewer at a time."
    )
    simulations = plan_simulations(models, designs, horizons, start)
    records = [
        Record.empty(each.model, len(each.horizons), len(estimators), replications)
        for each in simulations
    ]

    folder = None
    if save is not None or jax.process_count() > 1:
        arguments = {
            "random numbers": key,
            "models": list(models.values()),
            "designs": list(designs.values()),
            "estimators": list(estimators.values()),
            "steps": horizons,
            "replications": replications,
            "starting states": start,
        }
        identity = {name: digest(value) for name, value in arguments.items()}
        _hosts.check_agreement(identity | {"save settings": digest(save is None)})
    if save is not None:
        folder = Folder(save, identity)
        saved = _hosts.on_first(folder.read) or {}
        records = _hosts.from_first([saved.get(*each) for each in enumerate(records)])

    truths = {
        name: exact_truth(name, model)
        if isinstance(model, Model)
        else simulated_truth(key, model, horizons[-1], replications)
        for name, model in models.items()
    }
    request = Request(key, list(estimators.values()), replications, start, truths)
    with tqdm(
        total=sum(replications * each.horizons[-1] for each in simulations),
        initial=sum(int(records[each.number].done) * each.horizons[-1] for each in simulations),
        unit="step",
        unit_scale=True,
        leave=False,
        disable=not (progress and _hosts.is_first()),
    ) as bar:
        for group in group_by_shape(simulations):
            for number, record in run_group(request, group, records, bar.update):
                records[number] = record
                if folder is not None:
                    _hosts.on_first(functools.partial(folder.write, number, record))
    return _tabulate(request, simulations, records, list(estimators))


def _tabulate(
    request: Request, simulations: list[Simulation], records: list[Record], names: list[Hashable]
) -> Table:
    """Rows in the order of the arguments: by model, design, estimator, horizon and arm."""
    places: dict[tuple, list] = {}
    for simulation, record in zip(simulations, records, strict=True):
        effect, error, least_variance = request.truths[simulation.model_name]
        for index in np.ndindex(record.origin.shape):
            horizon, estimator, arm = index
            steps, visits = simulation.horizons[horizon], record.visits[horizon]
            labels = simulation.model_name, simulation.design_name, names[estimator]
            row: dict[str, Any] = dict(zip(NAMES, labels, strict=True))
            row |= {"steps": steps, "arm": arm + 1, "effect": float(effect[arm])}
            row |= record.scores.columns(index, request.replications, least_variance / steps)
            row |= {"least_variance": least_variance, "effect_error": float(error[arm])}
            row["bias_error"] = math.hypot(row["bias_error"], error[arm])
            sample = Sample(record.kept[:, horizon, estimator, arm], visits / max(visits.sum(), 1))
            places.setdefault(labels, []).append((row, sample))
    return Table(*zip(*(pair for pairs in places.values() for pair in pairs), strict=True))
