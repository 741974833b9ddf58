"""A run as a row of windows, each cut into an early and a late part at the estimator's lag."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from .._backend import matmul, row_sums
from ._moments import Moments, chained, repeat
from ._schedule import Average, Schedule


class Window(NamedTuple):
    """One window on each arm. Axes of length 2 are its early and late parts, as in `Moments`."""

    moves: Float[Array, "A S S"]
    joint: Float[Array, "A 2 S S"]
    mean: Float[Array, "A 2 S"]
    products: Float[Array, "A 2 2 S"]

    @staticmethod
    @jax.vmap
    def of(early: Moments, late: Moments) -> "Window":
        mixed = matmul(early.joint, late.mean)
        return Window(
            chained(early.moves, late.moves),
            jnp.stack([matmul(early.joint, late.moves), matmul(early.moves, late.joint)]),
            jnp.stack([early.mean, matmul(early.moves, late.mean)]),
            jnp.array([[early.square, mixed], [mixed, matmul(early.moves, late.square)]]),
        )

    def paying(self, scales: Float[Array, " A"], shifts: Float[Array, "A 2"]) -> "Window":
        """With each part's sum Y changed to scale · (Y + shift)."""
        scale, shift = scales.reshape(-1, 1, 1), shifts[..., None]
        mean = self.mean + shift
        products = (
            self.products
            + shift[:, None] * mean[:, :, None]
            + (shift[:, :, None] * self.mean[:, None])
        )
        joint = self.joint + shift[..., None] * self.moves[:, None]
        return Window(
            self.moves, scale[..., None] * joint, scale * mean, scale[..., None] ** 2 * products
        )

    def late(self, arm: int | Array) -> Moments:
        return Moments(
            self.moves[arm], self.joint[arm, 1], self.mean[arm, 1], self.products[arm, 1, 1]
        )


class Row(NamedTuple):
    """An optional first window, some regular ones, and a last, whose end states are lumped.

    Attributes:
        back: the number of whole windows that a late step looks back over. An early step looks
            back over one more.
        lengths: for the first, regular and last windows, the steps in each part that can count.
    """

    first: Window | None
    regular: Window
    last: Window
    regulars: Int[Array, ""]
    back: Int[Array, ""]
    lengths: Int[Array, "3 2"]

    def paying(self, scales: Float[Array, " A"], shifts: Float[Array, " A"]) -> "Row":
        """With each reward R changed to scale · (R + shift)."""

        def paid(window: Window, steps: Array) -> Window:
            return window.paying(scales, shifts[:, None] * steps.astype(shifts.dtype)[None])

        return self._replace(
            first=None if self.first is None else paid(self.first, self.lengths[0]),
            regular=paid(self.regular, self.lengths[1]),
            last=paid(self.last, self.lengths[2]),
        )


def lay_out(
    transitions: Array,
    rewards: Array,
    noise: Array,
    *,
    schedule: Schedule,
    average: Average,
    steps: Array,
) -> Row:
    """Takes rewards and their noise's variance by edge."""
    width, lag = schedule.width, jnp.int32(average.lag)
    back = jnp.maximum(lag - 1, 0) // width if average.streaks else jnp.int32(0)
    minimax = schedule.order == "minimax"
    reserved = 2 * jnp.int32(schedule.window) if minimax else 0
    first = jnp.maximum(reserved, 1) if minimax else 0
    count = (steps - reserved - first) // width
    totals = jnp.stack([first, width, steps - first - count * width]).astype(jnp.int32)
    early = jnp.minimum(lag - back * width, jnp.minimum(totals, width))
    lengths = jnp.stack([early, totals - early], axis=1)
    cut_short = early[2] < early[1]

    @jax.vmap
    def parts(moves: Array, paid: Array, noise: Array) -> list[Moments]:
        joint = moves * paid
        step = Moments(moves, joint, row_sums(joint), row_sums(joint * paid + moves * noise))
        whole = Moments.nothing(jnp.eye(len(moves), dtype=moves.dtype))
        counts = [*lengths[1], jnp.where(cut_short, early[2], lengths[2, 1]), lengths[0, 1]]
        ends = [whole, whole, Moments.nothing(jnp.ones_like(moves[:, :1])), whole]
        return repeat(Moments.then, step, counts[: 3 + minimax], ends[: 3 + minimax])

    head, tail, rest, *long_tail = parts(transitions, rewards, noise)
    short = rest
    if not average.streaks:
        head, short = (jax.vmap(Moments.nothing)(part.moves) for part in (head, rest))
        lengths = lengths.at[:, 0].set(0)
    ending = jax.vmap(Moments.nothing)(jnp.ones_like(transitions[:, :1, :1]))
    last = optax.tree.where(cut_short, Window.of(short, ending), Window.of(head, rest))
    opening = Window.of(head, *long_tail) if minimax else None
    return Row(opening, Window.of(head, tail), last, count, back, lengths)
