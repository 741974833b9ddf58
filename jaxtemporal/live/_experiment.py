"""The online design, driven one step at a time by a live system."""

import os
from collections.abc import Iterable
from typing import Any, Self

from .._base import format_numbers, format_table
from ..designs import Online
from ._estimate import LiveEstimate, live_estimate
from ._progress import Progress
from ._saving import Files, Settings

# Beyond this, a variance could overflow and spoil the tally for good.
_LARGEST_REWARD = 1e100
_USUAL_DESIGN = Online()


class Experiment:
    """Ask for an arm in the system's state, record what followed, and read the estimate.

    A call that raises changes nothing. One thread may assign and record while others read or save.

    Args:
        states: their number, to count them from 0, or a list of labels.
        arms: the same. The first is the control.
        seed: a whole number, which fixes the random draws.
        design: the online design's settings, such as its constraints.

    >>> experiment = Experiment(states=["calm", "busy"], arms=["old", "new"], seed=0)
    >>> experiment.assign("calm") in ("old", "new")
    True
    >>> experiment.record(2.5, "busy")
    >>> experiment.steps
    1
    """

    def __init__(
        self,
        states: int | Iterable[Any],
        arms: int | Iterable[Any] = 2,
        *,
        seed: int,
        design: Online = _USUAL_DESIGN,
    ) -> None:
        self._settings, self._files = Settings.checked(states, arms, seed, design), Files()
        self._progress = Progress.start(design, len(self.arms), len(self.states))

    def assign(self, state: Any) -> Any:
        """The arm to run now. The state need not be the last `next_state`: no move links them."""
        states, arms, seed, _ = self._settings
        if pending := self.pending:
            raise ValueError(
                f"Arm {pending[1]!r}, assigned in state {pending[0]!r}, has no outcome yet. Record "
                "it, or skip it if the outcome is lost."
            )
        progress = self._progress = self._progress.assigned(seed, states.number(state))
        return arms.names[progress.pending[1]]  # type: ignore[index]

    def record(self, reward: float, next_state: Any) -> None:
        """The outcome of the last assignment. Now and then this pauses to refit the design."""
        states, _, _, design = self._settings
        if (pending := self._progress.pending) is None:
            raise ValueError("No assignment is waiting for an outcome. Assign an arm first.")
        step = *pending, states.number(next_state), _as_reward(reward)
        self._progress = self._progress.recorded(design, step)

    def skip(self) -> None:
        """Forget the pending assignment, if there is one, since its outcome is lost."""
        self._progress = self._progress._replace(pending=None)

    def estimate(self) -> LiveEstimate:
        """The effect so far, with an interval that stays valid however often it is read."""
        return live_estimate(self._progress.whole_history(), self.arms)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, whole or not at all. Refuses to replace what another writer saved."""
        self._files.write(path, self._settings, self._progress)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """A saved experiment, which goes on as if it had never stopped."""
        experiment = cls.__new__(cls)
        experiment._files = Files()
        experiment._settings, experiment._progress = experiment._files.read(path)
        return experiment

    @property
    def states(self) -> tuple[Any, ...]:
        """The states' labels."""
        return self._settings.states.names

    @property
    def arms(self) -> tuple[Any, ...]:
        """The arms' labels, the control first."""
        return self._settings.arms.names

    @property
    def steps(self) -> int:
        """The number of outcomes recorded."""
        return self._progress.steps

    @property
    def pending(self) -> tuple[Any, Any] | None:
        """The state and arm of the assignment that awaits its outcome, if any."""
        pending = self._progress.pending
        return pending and (self.states[pending[0]], self.arms[pending[1]])

    @property
    def probabilities(self) -> Any:
        """The current chance of each arm in each state: a NumPy array of shape (arms, states)."""
        return self._progress.table.copy()

    def __repr__(self) -> str:
        states, arms, seed, _ = self._settings
        rows = [
            ("", "states", str(states)),
            ("", "arms", str(arms)),
            ("", "seed", str(seed)),
            ("", "steps", format_numbers(self.steps)),
            ("", "pending", "state {!r}, arm {!r}".format(*self.pending) if self.pending else "no"),
        ]
        return f"Experiment\n{format_table(rows, text_columns=3)}"


def _as_reward(reward: Any) -> float:
    try:
        if not isinstance(reward, str | bytes) and abs(value := float(reward)) <= _LARGEST_REWARD:
            return value
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(
        f"The reward must be a finite number, at most {_LARGEST_REWARD:g} in size, not {reward!r}. "
        "If the outcome is lost, skip it."
    )
