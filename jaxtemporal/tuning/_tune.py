"""Improve a design by gradient, from many starts at once."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray
from tqdm import tqdm

from .._arrays import as_count
from .._display import format_numbers, format_table
from .._status import is_eager
from ..simulation._setup import check_key
from ._knobs import LATTICE, Coordinates, Knobs
from ._landscape import Landscape

_CHUNK = 25
_ITERATIONS, _RANDOM_ITERATIONS = 10_000, 300
# A start has finished when this many iterations improve it by less than this share.
_PATIENCE, _LEAST_GAIN = 100, 1e-6
_MOST_RETREATS = 20
_MOST_STARTS = 4096
_LOGARITHMIC_FALL = 1000


class Tuned(eqx.Module):
    """The best design found.

    Attributes:
        design: shaped like the one given.
        loss: the objective there.
        history: the objective at each iteration, with a column for each start if there are several.
    """

    design: Any
    loss: Float[Array, ""]
    history: Float[Array, "iterations *starts"]

    def __repr__(self) -> str:
        parts = self.design if isinstance(self.design, tuple | list) else [self.design]
        rows = [
            ("", jax.tree_util.keystr(path[-1:]).lstrip("."), format_numbers(leaf))
            for path, leaf in jax.tree.leaves_with_path(parts)
            if eqx.is_array_like(leaf)
        ]
        began = format_numbers(np.ravel(self.history)[0])
        loss = f"{format_numbers(self.loss)}, from {began} in {len(self.history):,} iterations"
        names = " with ".join(type(part).__name__ for part in parts)
        return f"Tuned {names}\n{format_table([*rows, ('', 'loss', loss)], text_columns=3)}"


class _Search(NamedTuple):
    """One start. `sound` is the last point that had a value."""

    point: Coordinates
    state: optax.OptState
    sound: Coordinates
    retreats: Int[Array, ""]
    best: Coordinates
    least: Float[Array, ""]
    unit: Float[Array, ""]


def tune(
    objective: Callable[..., Array],
    design: Any,
    optimizer: optax.GradientTransformation,
    key: PRNGKeyArray | None = None,
    *,
    starts: int = 1,
    iterations: int | None = None,
    progress: bool = True,
) -> Tuned:
    """Minimise an objective over a design's chances, window and burn-in.

    The optimizer moves log-odds, and the logarithms of whole numbers, so every design tried is
    valid. It sees the objective on a logarithmic scale, so units do not matter.

    Args:
        objective: `objective(design)`, or `objective(design, key)` if it is random. It returns one
            number. See `jaxtemporal.objectives` for ready ones.
        design: where to start: a design, or a pair (design, estimator) to tune a burn-in too. Your
            own design has its floats tuned freely.
        optimizer: any of optax's, such as `optax.adam(0.1)` or `optax.lbfgs()`.
        key: for a random objective, and for several starts.
        starts: the design given, and others scattered around it.
        iterations: the most to take; it stops sooner if nothing improves. The default is 10,000,
            or 300 for a random objective, which takes them all.
        progress: whether to show a bar.

    >>> from jaxtemporal import designs, models, objectives
    >>> objective, coin = objectives.variance(models.queue(10)), designs.Markov(np.full((2, 10), 0.5))
    >>> print(f"{tune(objective, coin, optax.adam(0.1)).loss:.0f}")
    914
    """
    if not callable(objective):
        raise TypeError(f"objective must be a function of a design, not {objective!r}.")
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(f"optimizer must be optax's, such as optax.adam(0.1), not {optimizer!r}.")
    if not is_eager(objective, design, key):
        raise TypeError("tune runs its own loop, and cannot be called under jit, vmap or grad.")
    landscape = Landscape(objective, Knobs(design), _takes_key(objective))
    starts = as_count(starts, "starts", most=_MOST_STARTS)
    if iterations is None:
        iterations = _RANDOM_ITERATIONS if landscape.random else _ITERATIONS
    iterations = as_count(iterations, "iterations", most=10_000_000)
    if key is None and (landscape.random or starts > 1):
        need = "A random objective" if landscape.random else "More than one start"
        raise ValueError(f"{need} needs a key, such as jax.random.key(0).")
    # Without a key nothing random is used, and this one only fills its place.
    key = jax.random.key(0) if key is None else key
    check_key(key)
    scatter, descend, finish = jax.random.split(key, 3)

    searches = _begin(landscape.knobs, optimizer, scatter, starts)
    history, records = [], []
    with tqdm(
        total=iterations, unit="iteration", disable=not progress, delay=1, leave=False
    ) as bar:
        for done in range(0, iterations, _CHUNK):
            span = jnp.array([done, iterations], jnp.int32)
            searches, losses, slopes = _descend(landscape, optimizer, searches, descend, span)
            history.append(np.asarray(losses)[: iterations - done])
            _check_progress(landscape, searches, history[-1], np.asarray(slopes), done, finish)
            records.append(np.asarray(searches.least))
            bar.set_postfix(loss=records[-1].min(), refresh=False)
            bar.update(len(history[-1]))
            if not landscape.random and _has_stalled(records):
                break

    best = jax.tree.map(lambda leaf: leaf[records[-1].argmin()], searches.best)
    numbers, loss = landscape.settle(best, finish)
    losses = np.concatenate(history)
    tuned = landscape.knobs.design(best.reals, numbers.tolist())
    return Tuned(tuned, loss, jnp.asarray(losses if starts > 1 else losses[:, 0]))


def _takes_key(objective: Callable[..., Array]) -> bool:
    try:
        inspect.signature(objective).bind(None)
    except TypeError:
        return True
    return False


@eqx.filter_jit
def _begin(
    knobs: Knobs, optimizer: optax.GradientTransformation, key: Array, starts: int
) -> _Search:
    origin = knobs.origin()

    def begin(index: Array) -> _Search:
        noise = optax.tree.random_like(jax.random.fold_in(key, index), origin)
        point = optax.tree.where(index > 0, knobs.bounded(optax.tree.add(origin, noise)), origin)
        unknown = jnp.asarray(jnp.inf, float)
        return _Search(point, optimizer.init(point), origin, jnp.int32(0), point, unknown, unknown)

    return jax.vmap(begin)(jnp.arange(starts))


@eqx.filter_jit
def _descend(
    landscape: Landscape,
    optimizer: optax.GradientTransformation,
    searches: _Search,
    key: Array,
    span: Array,
) -> tuple[_Search, Array, Array]:
    """A chunk of iterations, with each one's objective and the largest entry of its gradient."""
    update = optax.with_extra_args_support(optimizer).update
    done, iterations = span

    def step(now: _Search, iteration: Array) -> tuple[_Search, tuple[Array, Array]]:
        draw = jax.random.fold_in(key, iteration)
        loss, slope = jax.value_and_grad(landscape)(now.point, draw)
        steepest = abs(
            jnp.concatenate([leaf.ravel().astype(float) for leaf in jax.tree.leaves(slope)])
        ).max()
        unit = jnp.where(now.unit < jnp.inf, now.unit, _first_unit(loss))
        value, rate = jax.value_and_grad(_rescaled)(loss, unit)
        slope = jax.tree.map(lambda leaf: leaf * rate.astype(leaf.dtype), slope)

        def value_fn(point: Coordinates) -> Array:
            return _rescaled(landscape(point, draw), unit)

        # optax mixes integers with floats.
        with jax.numpy_dtype_promotion("standard"):
            changes, state = update(slope, now.state, now.point, value=value, grad=slope, value_fn=value_fn)
        point = landscape.knobs.bounded(optax.apply_updates(now.point, changes))
        if landscape.random:
            # The lowest of noisy values is luck, so the result is an average of the late points.
            weight = jnp.minimum(8 / (iteration.astype(float) + 1), 1)
            best, least = _towards(
                (now.best, jnp.where(weight < 1, now.least, 0)), (now.point, loss), weight
            )
        else:
            best, least = optax.tree.where(
                loss < now.least, (now.point, loss), (now.best, now.least)
            )
        advanced = _Search(point, state, now.point, jnp.int32(0), best, least, unit)

        # A new window or burn-in may be out of range. Any other NaN is the objective's fault.
        wandered = (abs(now.point.wholes - now.sound.wholes) > LATTICE / 1e3).any()
        retreats = jnp.where(wandered, now.retreats + 1, _MOST_RETREATS)
        retreated = now._replace(point=_towards(now.point, now.sound, 0.5), retreats=retreats)
        after = optax.tree.where(jnp.isfinite(loss) & jnp.isfinite(steepest), advanced, retreated)
        active = (iteration < iterations) & (now.retreats < _MOST_RETREATS)
        return optax.tree.where(active, after, now), (loss, steepest)

    def all_starts(searches: _Search, iteration: Array) -> tuple[_Search, tuple[Array, Array]]:
        return jax.vmap(step, (0, None))(searches, iteration)

    searches, (losses, slopes) = lax.scan(
        all_starts, searches, done + jnp.arange(_CHUNK, dtype=jnp.int32)
    )
    return searches, losses, slopes


def _first_unit(loss: Array) -> Array:
    return jnp.where(loss > 0, loss / _LOGARITHMIC_FALL, jnp.where(loss < 0, -loss, 1))


def _rescaled(loss: Array, unit: Array) -> Array:
    """A logarithm for a large loss, so that steps do not shrink as it falls; linear near zero."""
    return jnp.arcsinh(loss / unit)


def _towards(here: Any, there: Any, share: Any) -> Any:
    return jax.tree.map(lambda a, b: a + jnp.asarray(share, a.dtype) * (b - a), here, there)


def _has_stalled(records: list[np.ndarray]) -> bool:
    chunks = _PATIENCE // _CHUNK
    if len(records) <= chunks:
        return False
    return bool((records[-1 - chunks] - records[-1] <= _LEAST_GAIN * abs(records[-1])).all())


def _check_progress(
    landscape: Landscape,
    searches: _Search,
    losses: np.ndarray,
    slopes: np.ndarray,
    done: int,
    key: Array,
) -> None:
    """Name a NaN, or a gradient that is not there."""
    failed = np.flatnonzero(np.asarray(searches.retreats) >= _MOST_RETREATS)
    if failed.size:
        start = failed[0]
        point = jax.tree.map(lambda leaf: leaf[start], searches.point)
        sound = np.flatnonzero(np.isfinite(losses[:, start] + slopes[: len(losses), start]))
        iteration = done + (sound[-1] + 1 if sound.size else 0)
        where = f"iteration {iteration}" if iteration else "the starting design"
        where += f" of start {start}" if start else ""
        try:
            # Called plainly, the package's own functions name the cause.
            loss = landscape.at(
                point.reals, landscape.knobs.whole_numbers(point.wholes).tolist(), key
            )
        except ValueError as error:
            raise ValueError(f"The objective is NaN at {where}. {error}") from error
        if np.isfinite(loss) and np.isfinite(losses[-1, start]):
            raise ValueError(
                f"The objective is not differentiable at {where}: its gradient is NaN or infinite."
            )
        fault = "infinite" if np.isinf(loss) else "NaN"
        raise ValueError(
            f"The objective is {fault} at {where}."
            + " A smaller learning rate may help." * bool(iteration)
        )
    if done == 0 and not slopes.any() and not _has_slope_nearby(landscape, key):
        raise ValueError(
            "The objective is not differentiable in the design, or ignores it: its gradient is zero "
            "at the start and around it."
        )


@eqx.filter_jit
def _has_slope_nearby(landscape: Landscape, key: Array) -> Array:
    origin = landscape.knobs.origin()
    nearby = optax.tree.add_scale(origin, 0.1, optax.tree.random_like(key, origin))
    slope = jax.grad(landscape)(landscape.knobs.bounded(nearby), key)
    return jnp.stack([leaf.any() for leaf in jax.tree.leaves(slope)]).any()
