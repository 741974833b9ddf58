"""Sparse and periodic models beside SciPy, Clarabel and QuantEcon, and a simulator's overhead."""

import functools
import time
import warnings

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import quantecon
from measuring import best_of_each, duration, peak_memory, print_heading, print_row, seconds, timer
from scipy import sparse
from scipy.sparse.linalg import splu

import jaxtemporal as jt
from jaxtemporal.designs import Bernoulli, Online, Switchback
from jaxtemporal.estimators import MLE, SampleAverage

KEY = jax.random.key(0)
MODELS = "rental(5000)", "queue(100_000)", "marketplace(300)"
CLARABEL_SECONDS = 120


def build(name):
    return eval(f"jt.models.{name}")


def on_edges(model, values):
    sources = np.arange(model.num_states).repeat(values.shape[1])
    matrix = sparse.csr_array((np.ravel(values), (sources, np.ravel(model.successors))))
    matrix.resize(model.num_states, model.num_states)
    matrix.eliminate_zeros()
    return matrix


def as_scipy(model, arm):
    """One arm's matrix, and its mean reward in each state."""
    chances, rewards = np.asarray(model.transitions[arm]), np.asarray(model.rewards[arm])
    return on_edges(model, chances), rewards if rewards.ndim == 1 else (chances * rewards).sum(1)


def by_splu(matrix, rewards, root, ordering):
    """π and g from one factorisation. It is told the busiest state, without which it overflows."""
    pin = sparse.csc_array(([1.0], ([root], [root])), matrix.shape)
    factors = splu((sparse.eye_array(len(rewards)) - matrix + pin).tocsc(), ordering)
    law = factors.solve(np.eye(1, len(rewards), root)[0], "T")
    law /= law.sum()
    return law, factors.solve(rewards - law @ rewards)


def poisson():
    print_heading("π and g", "SciPy", "ours", "ratio", "target", "labels shuffled", "first call")
    for name, target in zip(MODELS, (2, 2, 1), strict=True):
        matrix, rewards = as_scipy(build(name), 0)
        order = np.random.default_rng(0).permutation(len(rewards))
        ours = functools.partial(jt.solve_poisson, matrix, rewards)
        shuffled = functools.partial(jt.solve_poisson, matrix[order][:, order], rewards[order])
        first, solution = seconds(ours), ours()
        root = int(solution.stationary.argmax())
        peers = [
            functools.partial(by_splu, matrix, rewards, root, ordering)
            for ordering in ("COLAMD", "MMD_AT_PLUS_A", *["NATURAL"] * (target == 2))
        ]
        (law, potential), found = peers[0](), solution.potential - solution.potential[root]
        np.testing.assert_allclose(solution.stationary, law, atol=1e-10)
        np.testing.assert_allclose(found, potential, atol=1e-8 * abs(potential).max())
        np.testing.assert_allclose(shuffled().stationary, solution.stationary[order], atol=1e-13)
        own, mixed, *theirs = best_of_each(*map(timer, (ours, shuffled, *peers)))
        cells = duration(min(theirs)), duration(own), f"**{min(theirs) / own:.1f}×**", f"{target}×"
        print_row(f"`{name}`", *cells, duration(mixed), duration(first))


def by_clarabel(model):
    """Its variance, its own time, and how it ended."""
    matrices = [as_scipy(model, arm)[0] for arm in range(2)]
    rewards = (
        model.rewards
        if model.rewards.ndim == 2
        else [on_edges(model, each) for each in model.rewards]
    )
    arms = map(jt.solve_poisson, matrices, rewards)
    weights = np.stack([arm.stationary**2 * arm.step_variance for arm in arms])
    kappa = cp.Variable(weights.shape, nonneg=True)
    inflow = matrices[0].T @ kappa[0] + matrices[1].T @ kappa[1]
    cells = np.nonzero(weights)
    variance = weights[cells] @ cp.inv_pos(kappa[cells])
    problem = cp.Problem(cp.Minimize(variance), [cp.sum(kappa) == 1, kappa[0] + kappa[1] == inflow])
    start = time.perf_counter()
    try:
        problem.solve(solver=cp.CLARABEL, time_limit=CLARABEL_SECONDS)
    except cp.SolverError:
        return np.nan, time.perf_counter() - start, "failed"
    return problem.value, problem.solver_stats.solve_time, problem.status.replace("_", " ")


def kappa():
    warnings.filterwarnings("ignore", "Solution may be inaccurate")
    print_heading("κ* to 1e-6", "V*", "ours", "first call", "Clarabel", "its V*", "its status")
    for name in MODELS:
        model = build(name)
        ours = functools.partial(jt.optimal_design, model, tolerance=1e-6)
        first, warm = seconds(ours), min(seconds(ours) for _ in range(2))
        variance, taken, status = by_clarabel(model)
        cells = f"{ours().variance:.7g}", duration(warm), duration(first), duration(taken)
        print_row(f"`{name}`", *cells, f"{variance:.7g}", status)


def simulation(replications=256, peer_steps=10**6):
    print_heading("a step of a coin", "steps", "QuantEcon", "with the average", "with the MLE")
    for name in MODELS:
        model = build(name)
        mixed = sparse.csr_matrix((as_scipy(model, 0)[0] + as_scipy(model, 1)[0]) / 2)
        start = int(jt.solve_poisson(*as_scipy(model, 0)).stationary.argmax())
        chain = quantecon.MarkovChain(mixed)
        peer = functools.partial(chain.simulate_indices, peer_steps, start, 8)
        (theirs,) = best_of_each(timer(peer))
        theirs /= 8 * peer_steps
        for steps in 10**6, 10**7:
            run = functools.partial(
                jt.simulate, KEY, model, Bernoulli(), steps=steps, replications=replications
            )
            visits = np.asarray(run(SampleAverage()).visits).sum(axis=(0, 1))
            states = np.arange(len(visits))
            np.testing.assert_allclose(visits @ states / visits.sum(), peer().mean(), rtol=0.05)
            times = (
                min(seconds(functools.partial(run, each)) for _ in range(2)) / steps / replications
                for each in (SampleAverage(), MLE())
            )
            cells = (f"{duration(each)}, **{theirs / each:.1f}×**" for each in times)
            print_row(f"`{name}`", f"{steps:,}", duration(theirs), *cells)


def memory():
    print_heading("peak memory", "`optimal_design`", "`simulate`, 256 runs of 1e5")
    calls = (
        "jt.optimal_design(jt.models.{}, tolerance=1e-6)",
        "jt.simulate(jax.random.key(0), jt.models.{}, jt.designs.Bernoulli(), replications=256)",
    )
    for name in MODELS:
        print_row(f"`{name}`", *(peak_memory(call.format(name), x64=True) for call in calls))


def unstructured(states=100_000, slots=5):
    rng = np.random.default_rng(0)
    successors = np.column_stack(
        [rng.integers(states, size=(states, slots - 1)), np.roll(np.arange(states), 1)]
    )
    moves = np.arange(states).repeat(slots), successors.ravel()
    matrix = sparse.csr_array((rng.dirichlet(np.ones(slots), states).ravel(), moves))
    ours = functools.partial(jt.solve_poisson, matrix, rng.normal(size=states))
    print_heading("π and g", "first call", "again", "residual")
    cells = duration(seconds(ours)), duration(*best_of_each(timer(ours)))
    print_row(f"random, {states:,} states, {slots} moves each", *cells, f"{ours().residual:.0e}")


def periodic(states=50):
    print_heading("phases of 50 states", "moves a state", "both arms' π and g", "κ*")
    rng = np.random.default_rng(0)
    for period in 24, 168, 672:
        shape = 2, period, states
        full = jt.Model.periodic(rng.dirichlet(np.ones(states), shape), rng.normal(size=shape))
        for model in jt.models.daily_queue(states, period=period), full:
            works = (functools.partial(f, model) for f in (jt.treatment_effect, jt.optimal_design))
            times = (min(seconds(work) for _ in range(3)) for work in works)
            print_row(str(period), str(model.transitions.shape[2]), *map(duration, times))


def bare_scan(simulator, steps, replications):
    """A coin and each arm's total reward, as a user would write them."""

    def take(carry, key):
        state, totals = carry
        for_arm, for_step = jax.random.split(key)
        arm = jax.random.bernoulli(for_arm).astype(jnp.int32)
        state, reward = simulator.step(for_step, state, arm)
        return (state, totals + jnp.where(jnp.arange(2) == arm, reward, 0)), None

    def run(key):
        start = simulator.initial, jnp.zeros(2, simulator.dtype)
        return jax.lax.scan(take, start, jax.random.split(key, steps))[0][1]

    return functools.partial(jax.jit(jax.vmap(run)), jax.random.split(KEY, replications))


def own_simulator(steps=20_000):
    pairs = {
        "coin, average": (Bernoulli(), SampleAverage()),
        "switchback, MLE": (Switchback(200), MLE()),
        "online, MLE": (Online(), MLE()),
    }
    print_heading("drivers", "runs", "bare scan, a step", *pairs, "the first, inside jit")
    for drivers, runs in (12, 32), (12, 512), (50, 512):
        city = jt.models.ride_hailing(drivers)
        ours = functools.partial(jt.simulate, KEY, city, steps=steps, replications=runs)
        works = [functools.partial(ours, *pair) for pair in pairs.values()]
        works = bare_scan(city, steps, runs), *works, jax.jit(works[0])
        bare, *times = best_of_each(*map(timer, works), rounds=2)
        ratios = (f"{each / bare:.2f}" for each in times)
        print_row(str(drivers), str(runs), duration(bare / steps / runs), *ratios)
