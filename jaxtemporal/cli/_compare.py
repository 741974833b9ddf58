"""`jaxtemporal compare`: the designs side by side on one model."""

import argparse
import ast
import inspect
from pathlib import Path

import jax
from tqdm import tqdm

from .. import Model, compare, load_model, models, usual_candidates
from .._base import as_count, as_seed
from ..logs import as_csv
from ._arguments import MODELS
from ._output import check_output

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def run(options: argparse.Namespace) -> None:
    check_output(options.table, (".csv",))
    check_output(options.plot, _PLOT_SUFFIXES)
    key = jax.random.key(as_seed(options.seed))
    candidates = usual_candidates(options.window, options.burn_in, quick=options.quick)
    model = _read_model(options.model, options.parameters)
    usual_steps = 20_000 if options.model == "hu_wager" else 100_000
    replications = as_count(options.replications, "replications")
    with tqdm(total=len(candidates) * replications, unit="run", leave=False) as bar:
        result = compare(
            key,
            model,
            candidates,
            steps=usual_steps if options.steps is None else options.steps,
            replications=replications,
            progress=bar.update,
        )
    print(f"{options.model}: {model.num_arms} arms, {model.num_states} states, seed {options.seed}")
    print(result)
    if options.table:
        options.table.write_bytes(as_csv(result.table()).encode())
    if options.plot:
        from .. import plots

        plots.comparison(result).savefig(options.plot, dpi=150)


def _read_model(name: str, parameters: list[str]) -> Model:
    if name not in MODELS:
        if not Path(name).is_file():
            raise ValueError(f"{name!r} is neither a file nor one of {', '.join(MODELS)}.")
        if parameters:
            raise ValueError(f"A model file takes no parameters, but got {parameters[0]!r}.")
        return load_model(name)
    build = getattr(models, name)
    known = inspect.signature(build).parameters
    values = {}
    for parameter in parameters:
        key, _, text = parameter.partition("=")
        if key not in known:
            raise ValueError(f"{name} takes {', '.join(f'{k}=' for k in known)} not {parameter!r}.")
        try:
            values[key] = ast.literal_eval(text)
        except (ValueError, TypeError, SyntaxError):
            raise ValueError(f"{key} must be a number, or several with commas: {text!r}.") from None
    return build(**values)
