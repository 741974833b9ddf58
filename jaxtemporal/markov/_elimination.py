"""Expected visits before a chain enters its root, by elimination that never subtracts.

They are the entries of (I − Q)⁻¹, where Q is the chain less its moves into the root. Gauss–Jordan
elimination subtracts only to form its pivots, 1 − Q(k,k). Grassmann, Taksar and Heyman's idea is to
add up the row's other probabilities instead. Every entry of the inverse then has a small relative
error, however small it is.

A batch of chains lies along the first axis or along the last, and the other has length one.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from .._backend import FEWEST_LANES, MOST_STATES_IN_LANES, add_up, as_one_kernel, matmul


def expected_visits(
    transitions: Float[Array, "first S S last"], root: Int[Array, "first 1 1 last"], leak: float
) -> Float[Array, "first S S last"]:
    """Mean visits to y from x, the start included, with `leak` added to each move to the root.

    The root's own column is left holding scratch values.
    """
    _, columns = _indices(transitions)
    if _is_small(transitions):
        return _state_by_state(jnp.where(columns == root, transitions + leak, transitions), root)
    exits = jnp.take_along_axis(transitions, root, axis=2, mode="promise_in_bounds")[..., 0, 0]
    moves = jnp.where(columns == root, 0, transitions)[..., 0]
    return _panel_by_panel(moves, exits + leak)[..., None]


def visits_before_exit(
    moves: Float[Array, "chains S S"], exits: Float[Array, "chains S"]
) -> Float[Array, "chains S S"]:
    """The same for chains that end, with probabilities `exits`. The diagonal is ignored."""
    return (_until_exit if _is_small(moves) else _panel_by_panel)(moves, exits)


def _until_exit(moves: Array, exits: Array) -> Array:
    chains, size = exits.shape
    table = jnp.concatenate([moves, exits[..., None]], axis=2)[..., None]
    return _state_by_state(table, jnp.full((chains, 1, 1, 1), size, jnp.int32))[:, :, :size, 0]


def _is_small(table: Array) -> bool:
    """Whether pivoting on one state at a time is quicker than pivoting on panels."""
    chains, size = table.shape[:2]
    return size <= (MOST_STATES_IN_LANES if chains >= 8 else 48)


def _indices(table: Array) -> tuple[Array, Array]:
    rows, columns = (jnp.arange(length, dtype=jnp.int32) for length in table.shape[1:3])
    return rows.reshape(1, -1, 1, 1), columns.reshape(1, 1, -1, 1)


def _state_by_state(table: Array, root: Array) -> Array:
    """Pivot on each row but the root's. The root's column collects the probability of leaving."""
    if len(table) >= FEWEST_LANES:
        return _state_by_state(table.swapaxes(0, 3), root.swapaxes(0, 3)).swapaxes(0, 3)
    rows, columns = _indices(table)

    def pivot_lines(table: Array, k: ArrayLike) -> tuple[Array, Array]:
        row = lax.dynamic_index_in_dim(table, k, axis=1, allow_negative_indices=False)
        column = lax.dynamic_index_in_dim(table, k, axis=2, allow_negative_indices=False)
        leaving = jnp.where((columns > k) | (columns == root), row, 0).sum(axis=2, keepdims=True)
        stay = jnp.where(k == root, 0, 1 / leaving)
        return jnp.where(columns == k, 1, row) * stay, jnp.where(rows == k, 1, column)

    # Carrying the next pivot's row and column lets XLA update the table in place.
    def pivot(k: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        table, row, column = carry
        replaced = jnp.where(k == root, -1, k)
        table = jnp.where((rows == replaced) | (columns == replaced), 0, table) + column * row
        return table, *pivot_lines(table, k + 1)

    # If state 0 is every chain's root, skipping it saves more than a loop of unknown length costs.
    first = (root == 0).all().astype(np.int32) if table.shape[3] > 1 else np.int32(0)

    def all_pivots(table: Array) -> Array:
        return lax.fori_loop(
            first, np.int32(rows.size), pivot, (table, *pivot_lines(table, first))
        )[0]

    return as_one_kernel(all_pivots, table)


def _panel_by_panel(table: Float[Array, "chains S S"], exits: Array) -> Array:
    """Pivot on a panel of states at once, which turns most of the work into matrix products."""
    size = table.shape[1]
    width = 8 if size <= 64 else 16 if size <= 256 else 64
    extra = -size % width
    states = jnp.arange(size + extra, dtype=jnp.int32)
    exits = jnp.pad(exits, ((0, 0), (0, extra)), constant_values=1)
    table = jnp.pad(table, ((0, 0), (0, extra), (0, extra)))

    def pivot(carry: tuple[Array, Array], start: Array) -> tuple[tuple[Array, Array], None]:
        def panel(array: Array, axis: int) -> Array:
            return lax.dynamic_slice_in_dim(array, start, width, axis, allow_negative_indices=False)

        table, exits = carry
        identity = (states[None] == start + states[:width, None]).astype(table.dtype)
        # Masks are factors here, because XLA does not vectorise the same choices made by `where`.
        outside = 1 - matmul(jnp.ones(width, table.dtype), identity)
        rows, panel_exits = panel(table, 1), panel(exits, 1)
        leaving = panel_exits + matmul(rows, (states >= start + width).astype(table.dtype))
        visits = _until_exit(panel(rows, 2), leaving)
        rows = matmul(visits, rows * outside[None, None] + identity[None])
        columns = panel(table, 2) * outside[None, :, None] + identity.T[None]
        table = table * (outside[None] * outside[:, None])[None] + _product(columns, rows)
        exits += jax.vmap(matmul)(columns, jax.vmap(matmul)(visits, panel_exits))
        return (table, exits), None

    (table, _), _ = lax.scan(pivot, (table, exits), states[::width])
    return table[:, :size, :size]


def _product(left: Array, right: Array) -> Array:
    """A batched matrix product. A thin one is spelled out, so that it fuses with its use."""
    if left.shape[2] > 8:
        return matmul(left, right)
    return add_up(left[:, :, k, None] * right[:, None, k] for k in range(left.shape[2]))
