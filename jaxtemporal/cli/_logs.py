"""`jaxtemporal analyze`, `aa-test` and `plan`: each option is the Python argument of its name."""

import argparse
from typing import Any

import jaxtemporal as jt

from .._base import replace_whole
from ..logs import as_csv
from ._arguments import LOG_OPTIONS
from ._output import check_output


def run_analyze(options: argparse.Namespace) -> None:
    _check_outputs(options, output=(".html", ".json", ".csv"))
    _show(jt.analyze(options.log, metric=_metrics(options), **_arguments(options)), options)


def run_aa_test(options: argparse.Namespace) -> None:
    _check_outputs(options, output=(".json", ".csv"))
    _show(jt.aa_test(options.log, metric=_metrics(options), **_arguments(options)), options)


def run_plan(options: argparse.Namespace) -> None:
    _check_outputs(options, output=(".json", ".csv"), schedule=(".csv",), probabilities=(".csv",))
    if not options.schedule and (options.start or options.schedule_window):
        raise ValueError("--start and --schedule-window go with --schedule.")
    metric, *others = _metrics(options)
    if others:
        raise ValueError("A plan is for one metric.")
    result = jt.plan(options.log, metric=metric, **_arguments(options))
    _show(result, options)
    if options.probabilities:
        replace_whole(options.probabilities, as_csv(result.probabilities()).encode())
    if options.schedule:
        rows = result.schedule(window=options.schedule_window, start=options.start)
        replace_whole(options.schedule, as_csv(rows).encode())


def _check_outputs(options: argparse.Namespace, **suffixes: tuple[str, ...]) -> None:
    taken = [options.log]
    for name, allowed in suffixes.items():
        check_output(file := getattr(options, name), allowed)
        if file is None:
            continue
        for other in taken:
            linked = file.exists() and other.exists() and file.samefile(other)
            if linked or file.resolve() == other.resolve():
                raise ValueError(f"--{name} would overwrite {str(other)!r}. Choose another name.")
        taken.append(file)


def _metrics(options: argparse.Namespace) -> list[Any]:
    if any(len(columns) > 2 for columns in options.ratio):
        raise ValueError("--ratio takes two columns, or one for its mean over the rows.")
    if not (metrics := [*options.metric, *(jt.Ratio(*columns) for columns in options.ratio)]):
        raise ValueError("Name a column with --metric, or two with --ratio.")
    return metrics


def _arguments(options: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name, value in vars(options).items() if name in LOG_OPTIONS}
    given["bins"] = given["bins"] and _bins(given["bins"])
    return {name: value for name, value in given.items() if value is not None}


def _bins(words: list[str]) -> Any:
    def parse(text: str) -> int | list[float]:
        try:
            return [float(edge) for edge in text.split(",") if edge] if "," in text else int(text)
        except ValueError:
            raise ValueError(f"--bins takes a count, or edges with commas, not {text!r}.") from None

    if all("=" in word for word in words):
        return {name: parse(text) for name, _, text in (word.rpartition("=") for word in words)}
    return parse(",".join(words))


def _show(result: Any, options: argparse.Namespace) -> None:
    print(result.to_json() if options.json else result)
    if options.output is None:
        return
    if (suffix := options.output.suffix.lower()) == ".html":
        from ..plots import report

        text = report(result)
    else:
        text = result.to_json() if suffix == ".json" else as_csv(result.table())
    replace_whole(options.output, text.encode())
