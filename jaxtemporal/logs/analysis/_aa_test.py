"""Fake schedules replayed over a history, in which every effect found is a false one."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from ..._backend import cores, exclusive, free_host_memory, side_by_side
from ..._base import as_count, as_seed
from ...inference import CONFIDENCE, thresholds
from .._bins import Bins
from .._clock import Duration
from .._document import Cells, Document, Passage, Row, Source, describe_log, merge_notes, number
from .._log import Log, Names
from ._assignment import with_fake_arms
from ._findings import Analyst, Finding
from ._levels import Metric, as_metrics, columns_of

# More would take hours, and is most likely a mistake.
_MOST_REPLAYS = 1_000_000
# With fewer of the log's steps for each, threads would only wait for Python's lock.
_STEPS_A_THREAD = 2**15
# At most what a replay takes for each step of the log.
_BYTES_A_STEP = 1024
# The replays that are drawn ahead for each thread.
_ROUNDS = 8
HEADLINE = "headline"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class AATest(Document):
    """How often each method's 95% interval excluded zero, when there was no effect.

    Attributes:
        rows: those of `table`.
        notes: what was read and how, in words.

    Examples:
        >>> import jaxtemporal as jt
        >>> columns = {"time": "time", "unit": "city", "metric": "rides"}
        >>> result = aa_test(jt.EXAMPLE_LOG, window="1h", seed=0, replays=20, **columns)
        >>> [(row["method"], row["intervals"]) for row in result.table()]
        [('headline', 20), ('difference in means', 20)]
    """

    rows: list[Row]
    notes: list[str]

    @property
    def false_positive_rate(self) -> float | np.ndarray:
        """The headline's rate, or an array for several metrics."""
        rates = [row["false_positive_rate"] for row in self.rows if row["method"] == HEADLINE]
        return np.array(rates) if len(rates) > 1 else rates[0]

    def table(self) -> list[Row]:
        """A row for each metric and method, with its rates and its intervals' median half-width."""
        return self.rows

    def details(self) -> Row:
        return {"notes": self.notes}

    def parts(self) -> Iterator[Passage]:
        headings = "metric", "method", "intervals", "false positives", "±", "median half-width"
        cells = [
            (
                row["metric"],
                row["method"],
                f"{row['intervals']:,}",
                number(row["false_positive_rate"], ".1%"),
                number(row["rate_error"], ".1%"),
                number(row["half_width"]),
            )
            for row in self.rows
        ]
        yield Cells([headings, *cells], text_columns=2)
        limit = thresholds.MOST_FALSE_POSITIVE_Z
        high = [
            f"{row['metric']} ({row['method']})"
            for row in self.rows
            if row["false_positive_rate"] - (1 - CONFIDENCE) > limit * row["rate_error"]
        ]
        verdict = f"Too many false positives: {', '.join(high)}."
        yield verdict if high else "No rate is above 5% by more than chance."
        yield " ".join(self.notes)


def aa_test(
    history: Source,
    *,
    time: str | Sequence[str],
    metric: Metric | Sequence[Metric],
    window: Duration,
    seed: int,
    state: Names = None,
    unit: str | None = None,
    step: Duration | None = None,
    bins: Bins = None,
    burn_in: Duration = 0,
    fixed_effects: Names = None,
    covariates: Names = None,
    shared: bool = False,
    replays: int = 1000,
) -> AATest:
    """Flip a coin for each unit's each window, analyse the result, and count false positives.

    This tests the intervals' width. It cannot show a bias from carryover, since fake arms have
    none. The arguments not listed are those of `analyze`.

    Args:
        history: a log with no experiment in it.
        window: the length of a fake window.
        seed: fixes the coins.
        shared: whether one coin serves all units.
        replays: the number of fake schedules.

    Returns:
        Each method's rate of false positives, which should be near 5%.

    Raises:
        ValueError: if the table cannot be read as given, or holds too few windows.

    Examples:
        >>> import jaxtemporal as jt
        >>> columns = {"time": "time", "unit": "city", "metric": "rides"}
        >>> result = aa_test(jt.EXAMPLE_LOG, window="1h", seed=0, replays=20, **columns)
        >>> result.false_positive_rate <= 0.05
        True
    """
    from ..reading import read_logs

    metrics, seed = as_metrics(metric), as_seed(seed)
    replays = as_count(replays, "replays", most=_MOST_REPLAYS)
    if window is None:
        raise ValueError("An A/A test needs a window, such as window='1h'.")
    logs = read_logs(
        history,
        time=time,
        metrics=list(map(columns_of, metrics)),
        state=state,
        covariates=covariates,
        unit=unit,
        step=step,
        window=window,
    )
    rows, notes = [], []
    for own, (log, _) in zip(metrics, logs, strict=True):
        analyst = Analyst(log, bins, burn_in, fixed_effects)
        seen: dict[str, list[list[float]]] = {}
        for finding in _replays(analyst, log, own, shared, seed, replays):
            for method, outcome in _outcomes(finding):
                seen.setdefault(method, []).append(outcome)
        rows += [_summarise(str(own), method, np.array(each)) for method, each in seen.items()]
        notes.append(describe_log(log))
    notes_of_all = merge_notes(list(map(str, metrics)), notes)
    return AATest(rows, [f"{replays:,} replays with seed {seed}.", *notes_of_all])


def _replays(
    analyst: Analyst, log: Log, metric: Metric, shared: bool, seed: int, count: int
) -> Iterator[Finding]:
    """Those of a long log share the cores. Coins are drawn in order, so results are the same."""
    random, room = np.random.default_rng(seed), free_host_memory() // (_BYTES_A_STEP * len(log))
    fakes = (with_fake_arms(random, log, shared) for _ in range(count))
    jobs = (functools.partial(analyst.find, *each, metric, fake=True) for each in fakes)
    if (threads := min(cores(), len(log) // _STEPS_A_THREAD, room)) < 2:
        yield from (job() for job in jobs)
    else:
        while batch := list(itertools.islice(jobs, _ROUNDS * threads)):
            yield from _on_threads(batch, threads)


@exclusive
def _on_threads(jobs: list[Callable[[], Finding]], threads: int) -> list[Finding]:
    """BLAS's own threads would take up the cores. Its limit is global, so callers take turns."""
    with threadpool_limits(1, "blas"):
        return side_by_side(jobs, threads)


def _outcomes(finding: Finding) -> Iterator[tuple[str, list[float]]]:
    """The ends of each method's interval, and its p-value."""
    found = {name: [x.lower[0], x.upper[0], x.p_value[0]] for name, x in finding.intervals.items()}
    yield HEADLINE, found.pop(str(finding.headline))
    yield from found.items()


def _summarise(metric: str, method: str, outcomes: np.ndarray) -> Row:
    lower, upper, p_values = outcomes[np.isfinite(outcomes).all(axis=1)].T
    count, margins = len(lower) or np.nan, (upper - lower) / 2
    return {
        "metric": metric,
        "method": method,
        "intervals": len(margins),
        "false_positive_rate": float(((lower > 0) | (upper < 0)).sum() / count),
        "rate_error": float(np.sqrt(CONFIDENCE * (1 - CONFIDENCE) / count)),
        "half_width": float(np.median(margins)) if len(margins) else np.nan,
        "rejection_rate": float((p_values < 1 - CONFIDENCE).sum() / count),
    }
