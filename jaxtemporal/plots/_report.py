"""An analysis as one HTML page, which needs no other file and runs no script."""

import base64
import io
from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from .._base import as_text
from ..logs import Analysis, Cells, Diagnosis, Heading, Row, as_html
from ._style import finish, label_rows

# More labels than this overlap on the axis of states.
_MOST_LABELS = 12
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; \
style-src 'unsafe-inline'">
<title>Experiment report</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1d2430; max-width: 62rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }
h2 { border-top: 1px solid #d5dae1; margin-top: 2rem; padding-top: 1rem }
table { display: block; overflow-x: auto; border-collapse: collapse; margin: 1rem 0;
  font-size: 14px; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #e6e9ee }
img { display: block; max-width: 100% }
summary { cursor: pointer }
</style>
<h1>Experiment report</h1>
"""


def report(result: Analysis) -> str:
    """An analysis as one self-contained HTML page, with its estimates, checks and plots.

    Args:
        result: what `analyze` returned.

    Returns:
        The page's text, to be saved in UTF-8.

    Examples:
        >>> import jaxtemporal as jt
        >>> result = jt.analyze(jt.EXAMPLE_LOG, time="time", unit="city", arm="arm", metric="rides")
        >>> report(result).splitlines()[0]
        '<!doctype html>'
    """
    return _PAGE + "\n".join(_sections(result)) + "\n</html>\n"


def _sections(result: Analysis) -> Iterator[str]:
    for metric, finding in result.findings.items():
        rows = [row for row in result.rows(metric) if not row["failed"]]
        yield as_html(result.estimate_parts(metric))
        if rows:
            figure = Figure((9, 1.5 + 0.35 * len(rows)), layout="constrained")
            _intervals(figure.subplots(), rows, result.arms)
            yield _image(figure, "Each method's estimate and 95% interval")
        yield as_html(result.check_parts(metric))
        if (diagnosis := finding.diagnosis) is None:
            continue
        figure = Figure((10, 4), layout="constrained")
        _states(figure, diagnosis, result)
        yield _image(figure, "Visits to each state by arm, and fitted against observed shares")
        visits = zip(diagnosis.states, diagnosis.visits.T, strict=True)
        cells = [[state, *(f"{count:,.0f}" for count in counts)] for state, counts in visits]
        table = as_html([Cells([["state", *result.arms], *cells])])
        yield f"<details><summary>Visits by state and arm</summary>{table}</details>"
    yield as_html([Heading("The log"), *result.notes])


def _intervals(axes: Axes, rows: list[Row], arms: tuple[str, ...]) -> None:
    for place, row in enumerate(rows):
        colour = "C0" if row["headline"] else "0.55"
        axes.plot([row["lower"], row["upper"]], [place] * 2, color=colour, linewidth=2.5)
        axes.plot(row["estimate"], place, "o", color=colour)
    axes.axvline(0, color="0.2", linewidth=0.8)
    labels = [f"{_short(row['arm'])}: " * (len(arms) > 2) + row["method"] for row in rows]
    label_rows(axes, labels)
    axes.set_xlabel(f"effect against {_short(arms[0])}, with 95% intervals", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)


def _states(figure: Figure, diagnosis: Diagnosis, result: Analysis) -> None:
    visits, shares = figure.subplots(1, 2)
    states = np.arange(len(diagnosis.states))
    for arm, counts in zip(result.arms, diagnosis.visits, strict=True):
        # Matplotlib hides a label that starts with an underscore.
        visits.plot(states, counts, ".-", linewidth=0.8, label=f" {_short(arm)}")
    visits.set_yscale("symlog")
    visits.set_ylim(0, 2 * diagnosis.visits.max() + 1)
    shares.bar(states, diagnosis.observed_shares, 1, color="0.85", label="observed")
    shares.plot(states, diagnosis.fitted_shares, ".-", linewidth=0.8, label="fitted")
    shares.yaxis.set_major_formatter(PercentFormatter(1))
    ticks = states[:: -(-len(states) // _MOST_LABELS)]
    for axes, title in (visits, "Visits to each state"), (shares, "Share of time in each state"):
        labels = [_short(diagnosis.states[tick]) for tick in ticks]
        axes.set_xticks(ticks, labels, rotation=40, ha="right", fontsize=8, parse_math=False)
        finish(axes, title, legend_columns=2)
        axes.get_legend().set(loc="best", bbox_to_anchor=None)


def _short(name: str) -> str:
    return as_text(name[:27]) + "…" * (len(name) > 27)


def _image(figure: Figure, description: str) -> str:
    stream = io.BytesIO()
    figure.savefig(stream, format="svg", metadata={"Date": None})
    encoded = base64.b64encode(stream.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{encoded}">'
