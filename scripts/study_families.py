"""Families of models: their efficiency, what a wrong one costs, and their speed.

Name sections to run only those: efficiency, wrong, speed. The last needs cvxpy and Clarabel.
"""

import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from measuring import duration, print_heading, print_row, seconds

import jaxtemporal as jt
from jaxtemporal.designs import Bernoulli, Online
from jaxtemporal.estimators import MLE

KEY = jax.random.key(0)


def queues(arrival=(0.2, 0.25), departure=0.6):
    """By default, far from any of the truths."""
    rates = {"arrival": arrival, "departure": departure}
    return jt.Family(lambda rates: jt.models.queue(30, **rates), rates)


def efficiency():
    print_heading("arrivals", "bound / V*", "n·MSE / V*", "coverage")
    for arrival in (0.3, 0.4), (0.38, 0.39):
        truth, start = queues(arrival, 0.45), queues()
        (row,) = jt.sweep(KEY, truth, Online(family=start), MLE(family=start), replications=2000)
        error = f"{row['relative_mse']:.3f} ± {row['relative_mse_error']:.3f}"
        bound = row["family_variance"] / row["least_variance"]
        print_row(str(arrival), f"{bound:.3f}", error, f"{row['coverage']:.1%}")


def changed(length, arrival):
    """`queue(30)`, but for the treatment's arrivals from this length on."""
    queue, lengths = jt.models.queue(30), np.arange(length, 29)
    moves = np.array(queue.transitions)
    moves[1, lengths, lengths] += moves[1, lengths, lengths + 1] - arrival
    moves[1, lengths, lengths + 1] = arrival
    return jt.Model(moves, queue.rewards)


def wrong():
    models = jt.grid(changed, length=[5, 10, 15, 20], arrival=[0.2, 0.3, 0.34, 0.37, 0.39])
    fits = {"free": MLE(), "family": MLE(family=queues())}
    table = jt.sweep(KEY, models, Bernoulli(), fits, steps=200_000, replications=1024)
    print_heading("from length", "arrival", "MSE over the free MLE's", "coverage")
    for free, own in zip(*(table.where(estimator=name) for name in fits), strict=True):
        ratio = f"{(own['rmse'] / free['rmse']) ** 2:.2f}"
        print_row(str(own["length"]), str(own["arrival"]), ratio, f"{own['coverage']:.0%}")


def by_clarabel(family):
    """The same problem, from information that is worked out here. Only the solve is timed."""
    import cvxpy as cp

    moves = np.asarray(family.model.transitions)
    slopes = jax.jacfwd(lambda point: family.at(point).model.transitions)(family.point)
    gradient = np.asarray(
        jax.grad(lambda point: jt.treatment_effect(family.at(point)))(family.point)
    )
    cells = np.einsum("axyi,axyj,axy->ijax", slopes, slopes, (moves > 0) / np.maximum(moves, 1e-99))
    size, unit = len(gradient), np.linalg.norm(gradient)
    kappa = cp.Variable(moves[..., 0].size, nonneg=True)
    information = cp.reshape(cells.reshape(size**2, -1) @ kappa, (size, size), order="C")
    flows = (np.eye(moves.shape[1])[None] - moves).reshape(kappa.size, -1)
    variance = cp.matrix_frac(gradient / unit, information)
    problem = cp.Problem(cp.Minimize(variance), [cp.sum(kappa) == 1, kappa @ flows == 0])
    problem.solve("CLARABEL")
    return problem.value * unit**2, problem.solver_stats.solve_time


def speed():
    def build(rates):
        """A queue of 100 lengths, whose three rates are constant over each stretch of it."""
        up, down = (
            each[:, np.arange(100) * rates.shape[1] // 100] for each in (rates[:2], rates[2:])
        )
        moves = jax.vmap(lambda up: jnp.diag(up[:-1], 1) + jnp.diag(down[0, 1:], -1))(up)
        moves += jax.vmap(jnp.diag)(1 - moves.sum(axis=2))
        return jt.Model(moves, np.tile(np.arange(100.0), (2, 1)))

    def tilted(shifts):
        """A dense model of 100 states, whose moves' log-odds are linear in the parameters."""
        random = np.random.default_rng(0)
        logs, ways = (
            random.normal(size=(2, 100, 100)),
            random.normal(size=(2, 100, 100, len(shifts))),
        )
        return jt.Model(jax.nn.softmax(logs + ways @ shifts), random.normal(size=(2, 100)))

    print_heading("work", "time", "against", "its time", "ratio")
    with jax.enable_x64():
        for kind, size in itertools.product(("queue", "dense"), (3, 30)):
            rates = np.tile([[0.42], [0.44], [0.45]], size // 3)
            family = jt.Family(*(build, rates) if kind == "queue" else (tilted, np.zeros(size)))
            ours = min(seconds(lambda family=family: jt.optimal_design(family)) for _ in range(6))
            variance, theirs = min((by_clarabel(family) for _ in range(2)), key=lambda x: x[1])
            np.testing.assert_allclose(jt.optimal_design(family).variance, variance, rtol=1e-3)
            cells = duration(ours), "Clarabel", duration(theirs), f"{theirs / ours:.1f}×"
            print_row(f"`optimal_design`, {kind}, {size} parameters", *cells)
    simulate = functools.partial(jt.simulate, KEY, jt.models.queue(30), Bernoulli())
    own, free = (
        min(seconds(functools.partial(simulate, fit)) for _ in range(4))
        for fit in (MLE(family=queues()), MLE())
    )
    print_row(
        "`MLE(family=)`", duration(own), "`MLE()`", duration(free), f"{own / free:.1f}× its time"
    )


if __name__ == "__main__":
    sections = {each.__name__: each for each in (efficiency, wrong, speed)}
    if unknown := set(sys.argv[1:]) - set(sections):
        sys.exit(f"There is no section {unknown.pop()!r}.\n\n{__doc__}")
    for name in sys.argv[1:] or sections:
        sections[name]()
