"""The optimizer's iterations, for all starts at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from ._parameters import LATTICE, Coordinates, Landscape, Parameters

# The iterations that one call of the compiled program takes.
CHUNK = 25
# After a step to an integer that has no value, it is halved up to this many times.
_MOST_RETREATS = 20
# A positive loss is taken on a logarithmic scale until it has fallen by this factor.
_LOGARITHMIC_FALL = 1000


class Search(NamedTuple):
    """The state of one start.

    Attributes:
        sound: the last point at which the objective had a value.
        retreats: how often the step from there has been halved.
        best: the best point so far, whose loss is `least`.
        unit: the scale of the loss; see `_advance`.
    """

    point: Coordinates
    state: optax.OptState
    sound: Coordinates
    retreats: Int[Array, ""]
    best: Coordinates
    least: Float[Array, ""]
    unit: Float[Array, ""]

    @property
    def failed(self) -> Array:
        return self.retreats >= _MOST_RETREATS


def scatter_starts(
    parameters: Parameters, optimizer: optax.GradientTransformation, key: Array, starts: int
) -> Search:
    origin = parameters.origin()

    def scatter(index: Array) -> Search:
        noise = optax.tree.random_like(jax.random.fold_in(key, index), origin)
        point = optax.tree.where(
            index > 0, parameters.bounded(optax.tree.add(origin, noise)), origin
        )
        unknown = jnp.asarray(jnp.inf, float)
        state = _plain(optimizer, point).init(point)
        return Search(point, state, origin, jnp.int32(0), point, unknown, unknown)

    return jax.vmap(scatter)(jnp.arange(starts))


def descend(
    landscape: Landscape,
    optimizer: optax.GradientTransformation,
    searches: Search,
    key: Array,
    done: Array,
    iterations: Array,
) -> tuple[Search, tuple[Array, Array]]:
    """A chunk of iterations, with each one's objective and the size of its gradient."""

    def step(now: Search, iteration: Array) -> tuple[Search, tuple[Array, Array]]:
        draw = jax.random.fold_in(key, iteration)
        loss, slope = jax.value_and_grad(landscape)(now.point, draw)
        steepness = sum(abs(leaf).sum().astype(loss.dtype) for leaf in jax.tree.leaves(slope))
        advanced = _advance(landscape, optimizer, now, loss, slope, draw)
        if landscape.random:
            # The lowest of noisy values is luck, so the result is an average of the late points.
            weight = jnp.minimum(8 / (iteration.astype(float) + 1), 1)
            so_far = now.best, jnp.where(now.least < jnp.inf, now.least, loss)
            best, least = _towards(so_far, (now.point, loss), weight)
        else:
            records = (now.point, loss), (now.best, now.least)
            best, least = optax.tree.where(loss < now.least, *records)
        advanced = advanced._replace(best=best, least=least)
        after = optax.tree.where(jnp.isfinite(loss + steepness), advanced, _retreat(now))
        active = (iteration < iterations) & ~now.failed
        return optax.tree.where(active, after, now), (loss, jnp.asarray(steepness))

    steps = done + jnp.arange(CHUNK, dtype=done.dtype)
    if len(searches.least) > 1:
        return lax.scan(jax.vmap(step, (0, None)), searches, steps)
    # Outside `vmap`, a branch or a line search does only the work that it needs.
    end, seen = lax.scan(step, jax.tree.map(lambda leaf: leaf[0], searches), steps)
    return jax.tree.map(lambda leaf: leaf[None], end), jax.tree.map(lambda x: x[:, None], seen)


def has_slope_nearby(landscape: Landscape, key: Array) -> Array:
    """Tells a start at a stationary point from an objective that has no gradient anywhere."""
    origin = landscape.parameters.origin()
    nearby = optax.tree.add_scale(origin, 0.1, optax.tree.random_like(key, origin))
    slope = jax.grad(landscape)(landscape.parameters.bounded(nearby), key)
    return jnp.stack([leaf.any() for leaf in jax.tree.leaves(slope)]).any()


def _advance(
    landscape: Landscape,
    optimizer: optax.GradientTransformation,
    now: Search,
    loss: Array,
    slope: Coordinates,
    draw: Array,
) -> Search:
    first_unit = jnp.where(loss > 0, loss / _LOGARITHMIC_FALL, jnp.where(loss < 0, -loss, 1))
    unit = jnp.where(now.unit < jnp.inf, now.unit, first_unit)

    def rescaled(loss: Array) -> Array:
        """A logarithm for a large loss, so that steps do not shrink as it falls."""
        return jnp.arcsinh(loss / unit)

    value, rate = jax.value_and_grad(rescaled)(loss)
    slope = jax.tree.map(lambda leaf: leaf * rate.astype(leaf.dtype), slope)
    changes, state = _update(optimizer, now, value, slope, lambda at: rescaled(landscape(at, draw)))
    point = landscape.parameters.bounded(optax.apply_updates(now.point, changes))
    return now._replace(point=point, state=state, sound=now.point, retreats=jnp.int32(0), unit=unit)


def _update(
    optimizer: optax.GradientTransformation,
    now: Search,
    value: Array,
    slope: Coordinates,
    function: Callable[[Coordinates], Array],
) -> tuple[Any, optax.OptState]:
    """Optimizers cannot say which extra arguments they need, and some refuse any others."""
    usual = {"value": value, "grad": slope, "value_fn": function}
    sharpness_aware = {"grad_fn": lambda at, _: jax.grad(function)(at)}
    update, errors = _plain(optimizer, now.point).update, []
    for extras in usual, usual | {"obj_fn": function}, sharpness_aware:
        try:
            # optax mixes integers with floats.
            with jax.numpy_dtype_promotion("standard"):
                changes, state = update(slope, now.state, now.point, **extras)
            chex.assert_trees_all_equal_shapes(changes, slope)
            return changes, state
        except (TypeError, ValueError, IndexError, AssertionError) as error:
            errors.append(error)
    raise TypeError(
        "tune cannot drive this optimizer. It offers one gradient, with value, grad, value_fn, "
        f"obj_fn or grad_fn. Try optax.adam(0.1). The optimizer said: {errors[1]}"
    ) from errors[1]


def _plain(
    optimizer: optax.GradientTransformation, like: Coordinates
) -> optax.GradientTransformationExtraArgs:
    """`optax.lookahead` wants a second copy of the parameters, which here joins its state."""
    paired = optax.LookaheadParams.init_synced
    if not isinstance(jax.eval_shape(optimizer.init, paired(like)), optax.LookaheadState):
        # `MultiSteps` takes extra arguments, though its class does not say so.
        takes_extras = isinstance(optimizer, optax.MultiSteps)
        return optimizer if takes_extras else optax.with_extra_args_support(optimizer)

    def update(slope: Any, state: Any, point: Any, **_: Any) -> tuple[Any, Any]:
        inner, slow = state
        changes, inner = optimizer.update(slope, inner, optax.LookaheadParams(point, slow))
        return changes.fast, (inner, optax.apply_updates(slow, changes.slow))

    return optax.GradientTransformationExtraArgs(
        lambda point: (optimizer.init(paired(point)), point), update
    )


def _retreat(now: Search) -> Search:
    """Halve a step that may have taken an integer out of range. Any other NaN ends the search."""
    wandered = (abs(now.point.integers - now.sound.integers) > LATTICE / 1000).any()
    point = _towards(now.point, now.sound, jnp.where(wandered, 0.5, 0))
    return now._replace(point=point, retreats=jnp.where(wandered, now.retreats + 1, _MOST_RETREATS))


def _towards(here: Any, there: Any, share: Array) -> Any:
    return jax.tree.map(lambda a, b: a + share.astype(a.dtype) * (b - a), here, there)
