"""From the arguments of a sweep to the simulations that it needs."""

import collections
import dataclasses
import inspect
import math
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from .._base import as_count
from ..designs import Design
from ..markov import Model, System
from ..optimal import Constraints
from ..simulation import Plan, as_law, make_plan

_MOST_ROWS = 1_000_000


class Simulation(NamedTuple):
    """One design on one model, stopped at each of these horizons. Names are the table's."""

    number: int
    model_name: Hashable
    design_name: Hashable
    model: System
    plan: Plan
    horizons: tuple[int, ...]


def named(things: Any, kind: type, plural: str) -> dict[Hashable, Any]:
    """One thing, several, or a dict of them, as a dict. A stack of models counts as several."""
    if isinstance(things, System) and (stack := things.stack_shape):
        things = [jax.tree.map(operator.itemgetter(at), things) for at in np.ndindex(stack)]
    if not isinstance(things, Mapping):
        several = isinstance(things, Iterable) and not isinstance(things, kind | str)
        listed = list(things) if several else [things]
        names = range(len(listed)) if kind is System else _unique(map(_name_of, listed))
        things = dict(zip(names, listed, strict=True))
    if not things:
        raise ValueError(f"A sweep needs at least one of its {plural}.")
    for thing in things.values():
        if not isinstance(thing, kind):
            name = "Model or Simulator" if kind is System else kind.__name__
            raise TypeError(f"{plural} must be {name} objects, but one is {thing!r}.")
    return dict(things)


def as_horizons(steps: Any) -> list[int]:
    """One number of steps or several, in rising order."""
    given = np.ravel(list(steps) if isinstance(steps, Iterator | set) else steps).tolist()
    if not given:
        raise ValueError("A sweep needs at least one number of steps.")
    if len(given) > 1:
        # A spaced range, such as numpy.geomspace gives, is seldom whole.
        given = [round(x) if isinstance(x, float) and math.isfinite(x) else x for x in given]
    return sorted({as_count(each, "steps") for each in given})


def count_rows(*axes: Sized) -> int:
    if (rows := math.prod(map(len, axes))) > _MOST_ROWS:
        raise ValueError(f"This sweep has {rows:,} rows, and the limit is {_MOST_ROWS:,}.")
    return rows


def plan_simulations(
    models: dict[Hashable, System], designs: dict[Hashable, Design], horizons: list[int], start: Any
) -> list[Simulation]:
    """Horizons for which a design makes the very same plan are checkpoints of one simulation.

    A simulator's horizons are not, since its intervals' batches divide the whole run.
    """
    simulations: list[Simulation] = []
    for model_name, model in models.items():
        for design_name, design in designs.items():
            try:
                as_law(start, model)
                plans = [make_plan(model, design, steps) for steps in horizons]
            except ValueError as error:
                error.add_note(f"This is design {design_name!r} on model {model_name!r}.")
                raise
            for index, (plan, steps) in enumerate(zip(plans, horizons, strict=True)):
                if index and isinstance(model, Model) and _same(plan, plans[index - 1]):
                    last = simulations[-1]
                    simulations[-1] = last._replace(horizons=(*last.horizons, steps))
                else:
                    names = len(simulations), model_name, design_name
                    simulations.append(Simulation(*names, model, plan, (steps,)))
    return simulations


def group_by_shape(simulations: list[Simulation]) -> list[list[Simulation]]:
    """Simulations that differ only in their numbers, and so can run as one batch."""
    groups = collections.defaultdict(list)
    for each in simulations:
        leaves, structure = jax.tree.flatten((each.model, each.plan))
        groups[structure, tuple(map(jax.typeof, leaves)), each.horizons].append(each)
    return list(groups.values())


def _same(first: Plan, second: Plan) -> bool:
    return bool(eqx.tree_equal(*jax.tree.map(np.asarray, (first, second))))


def _name_of(thing: Any) -> str:
    """The call that would make it, less the arguments that are defaults or arrays."""
    if not dataclasses.is_dataclass(thing) or isinstance(thing, type):
        return repr(thing)
    arguments = []
    for name, parameter in inspect.signature(type(thing).__init__).parameters.items():
        value = getattr(thing, name, None)
        if isinstance(value, jax.Array | np.ndarray | np.generic) and value.ndim == 0:
            value = value.item()
        if isinstance(value, Constraints):
            arguments.append(f"{name}={_name_of(value)}")
        elif isinstance(value, int | float | str) and value != parameter.default:
            shown = f"{value:g}" if isinstance(value, float) else repr(value)
            arguments.append(
                f"{name}={shown}"
                if parameter.kind == parameter.KEYWORD_ONLY
                or parameter.default is not parameter.empty
                else shown
            )
    return f"{type(thing).__name__}({', '.join(arguments)})"


def _unique(names: Iterable[str]) -> list[str]:
    seen: collections.Counter[str] = collections.Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return unique
