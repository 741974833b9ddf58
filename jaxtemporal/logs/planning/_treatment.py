"""The two arms' chains: a pilot's fit, or a history's with the treatment that the user assumes."""

from collections.abc import Callable

import jax
import numpy as np

from ...markov import DENSE, Model, Tally, fit, solve_poisson, treatment_effect
from .._bins import States
from .._log import Log

# Beyond this, each state all but surely makes its best move.
_STRONGEST_TILT = 16


def fit_log(log: Log, states: States, series: np.ndarray) -> Model:
    """A chain for each of two arms. In a history both are the same."""
    arms = len(log.arm_names) or 1
    # Steps whose next state is unknown go to a spare arm, which is then cut off.
    arm = np.where(log.linked, 0 if log.arm is None else log.arm, arms)
    path = np.pad(states.numbers, (0, 1)), arm, series
    tally = Tally.from_path(*path, num_states=len(states.labels), num_arms=arms + 1, pattern=DENSE)
    return fit(jax.tree.map(lambda leaf: leaf[np.array([0, arms - 1])], tally))


def with_treatment(fitted: Model, effect: float, carryover: float) -> Model:
    """The control's chain, beside one whose long-run reward is higher by `effect`.

    The share `carryover` of it comes from moves tilted towards states of higher potential. The
    rest is added to every step's reward.
    """
    moves, rewards, noise = (
        np.asarray(each[0]) for each in (fitted.transitions, fitted.rewards, fitted.reward_variance)
    )
    wanted = effect * carryover
    potential = np.asarray(solve_poisson(moves, rewards).potential)
    lead = np.where(moves > 0, potential[None] - (moves @ potential)[:, None], 0)
    lead *= np.sign(wanted) / (np.sqrt((moves * lead**2).sum(axis=1).mean()) or 1)

    def tilted(strength: float, direct: float = 0) -> Model:
        odds = moves * np.exp(strength * (lead - lead.max(axis=1, keepdims=True)))
        treated = odds / odds.sum(axis=1, keepdims=True)
        # The tilt itself leaves each state's mean reward as it was.
        shift = direct - ((treated - moves) * rewards).sum(axis=1, keepdims=True)
        pairs = (moves, treated), (rewards, rewards + shift), (noise, noise)
        return Model(*map(np.stack, pairs))

    strength = _solve(lambda each: abs(float(treatment_effect(tilted(each)))), abs(wanted))
    return tilted(strength, effect - wanted)


def _solve(carried: Callable[[float], float], wanted: float) -> float:
    from scipy.optimize import brentq

    if not wanted:
        return 0
    weak, strong, most = 0.0, 2.0**-10, 0.0
    while strong <= _STRONGEST_TILT:
        try:
            most = max(most, carried(strong))
        except ValueError:  # So strong a tilt splits the chain.
            break
        if most >= wanted:
            return brentq(lambda each: carried(each) - wanted, weak, strong, rtol=1e-9)
        weak, strong = strong, 2 * strong
    raise ValueError(
        f"The state can carry an effect of at most {most:.3g}, and effect × carryover is "
        f"{wanted:.3g}. Assume less, or choose a state that the metric depends on."
    )
