"""`jaxtemporal compare`: the designs side by side on one model."""

import argparse
import ast
import inspect
from pathlib import Path

import jax
from tqdm import tqdm

from .. import Model, compare, load_model, models, usual_candidates
from .._arrays import as_count, as_seed
from ..logs._document import as_csv
from ._output import check_output

# A simulator has no optimal design to compare with.
_MODELS = [name for name in models.__all__ if name != "ride_hailing"]
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_parser(commands: argparse._SubParsersAction) -> None:
    summary = "Find a model's optimal design, and simulate it beside the other designs."
    parser = commands.add_parser("compare", help=summary, description=summary)
    parser.set_defaults(run=_compare)
    add = parser.add_argument
    names = ", ".join(_MODELS)
    add("model", nargs="?", default="hu_wager", help=f"a .json or .npz file, or one of {names}")
    add("parameters", nargs="*", metavar="name=value", help="such as states=10 arrival=0.3,0.4")
    add("--steps", type=float, help="steps a run (default: 100000, or 20000 for hu_wager)")
    add("--replications", type=float, default=2000, help="runs a design (default: 2000)")
    add("--window", type=int, default=200, help="steps in a switchback window (default: 200)")
    add("--burn-in", type=int, help="steps dropped from each window (default: a quarter)")
    add("--quick", action="store_true", help="only coins, switchbacks and the oracle")
    add("--seed", type=int, default=0, help="the random seed (default: 0)")
    add("--table", type=Path, metavar="FILE.csv", help="write the table here")
    add("--plot", type=Path, metavar="FILE.png", help="write a plot here (.png, .svg or .pdf)")


def _compare(options: argparse.Namespace) -> None:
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
    if name not in _MODELS:
        if not Path(name).is_file():
            raise ValueError(f"{name!r} is neither a file nor one of {', '.join(_MODELS)}.")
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
