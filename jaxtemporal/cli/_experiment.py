"""`jaxtemporal experiment`: one step of a live experiment a call, against its saved file."""

import argparse
import dataclasses
import json
from typing import Any

import numpy as np

from .. import Constraints, Experiment
from ..designs import Online
from ._arguments import LIMITS


def start(options: argparse.Namespace) -> None:
    limits = {name: value for name in LIMITS if (value := getattr(options, name)) is not None}
    design = Online(constraints=Constraints(**limits) if limits else None)
    states, arms = _count_or_labels(options.states), _count_or_labels(options.arms)
    experiment = Experiment(states, arms, seed=options.seed, design=design)
    experiment.save(options.file)
    print(experiment)


def assign(options: argparse.Namespace) -> None:
    experiment = Experiment.load(options.file)
    arm = experiment.assign(_state(experiment, options.state))
    # Nobody may act on an arm that the file does not hold.
    experiment.save(options.file)
    print(arm)


def record(options: argparse.Namespace) -> None:
    try:
        reward, next_state = options.outcome
        reward = float(reward)
    except ValueError:
        given = " ".join(options.outcome)
        raise ValueError(f"Expected a reward such as 2.5, then a state, not {given!r}.") from None
    experiment = Experiment.load(options.file)
    experiment.record(reward, _state(experiment, next_state))
    experiment.save(options.file)


def skip(options: argparse.Namespace) -> None:
    experiment = Experiment.load(options.file)
    experiment.skip()
    experiment.save(options.file)


def estimate(options: argparse.Namespace) -> None:
    estimate = Experiment.load(options.file).estimate()
    if not options.json:
        print(estimate)
        return
    fields = dataclasses.asdict(estimate)
    for name in "estimate", "standard_error", "lower", "upper":
        # JSON has neither infinity nor NaN.
        fields[name] = np.where(np.isfinite(fields[name]), fields[name], np.array(None)).tolist()
    print(json.dumps(fields))


def _count_or_labels(text: str) -> int | list[str]:
    try:
        return int(text)
    except ValueError:
        labels = [label.strip() for label in text.split(",")]
    if len(labels) < 2 or not all(labels):
        raise ValueError(f"Expected a count such as 30, or labels such as low,high, not {text!r}.")
    return labels


def _state(experiment: Experiment, text: str) -> Any:
    """The label that prints as this text. Anything else is left for the experiment to refuse."""
    return {str(label): label for label in experiment.states}.get(text.strip(), text)
