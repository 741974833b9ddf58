"""Gradients, exact errors, constraints and tuning, each beside what it replaces. In float64."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from measuring import best_of_each, duration, print_heading, print_row, random_chains, seconds

import jaxtemporal as jt
from jaxtemporal.designs import Bernoulli, Markov, Switchback
from jaxtemporal.estimators import HorvitzThompson, SampleAverage

KEY = jax.random.key(0)


def gradient_costs():
    def of_kappa(model):
        return (jt.optimal_design(model).kappa ** 2).sum()

    functions = {
        "effect": jt.treatment_effect,
        "variance": lambda model: jt.asymptotic_variance(model, Bernoulli().init(model, 1)),
        "V*": lambda model: jt.optimal_design(model).variance,
        "κ*": of_kappa,
    }
    models = {f"dense, S = {size}": jt.Model(*random_chains(2, size)) for size in (8, 32, 512)}
    models |= {"`hu_wager()`": jt.models.hu_wager(), "`rental(100)`": jt.models.rental()}
    print_heading("gradient over value", *functions)
    for name, model in models.items():
        ratios = []
        for function in functions.values():
            both = jax.jit(function), jax.jit(jax.grad(function))
            timers = (lambda f=f, model=model: seconds(lambda: f(model)) for f in both)
            value, gradient = best_of_each(*timers)
            ratios.append(f"{gradient / value:.1f}")
        print_row(name, *ratios)


def against_cvxpylayers(states=32):
    import cvxpy as cp
    from cvxpylayers.jax import CvxpyLayer

    transitions, rewards = map(jnp.asarray, random_chains(2, states))
    direction = np.random.default_rng(0).normal(size=(2, states))
    kappa, weights = cp.Variable((2, states)), cp.Parameter((2, states), nonneg=True)
    chains = [cp.Parameter((states, states)) for _ in range(2)]
    # One flow equality follows from the others, and would make the peer's system singular.
    flows = kappa[0] + kappa[1] - kappa[0] @ chains[0] - kappa[1] @ chains[1]
    variance = cp.sum(cp.multiply(weights, cp.inv_pos(kappa)))
    problem = cp.Problem(cp.Minimize(variance), [cp.sum(kappa) == 2 * states, flows[1:] == 0])

    def inputs(transitions, rewards):
        arms = jt.solve_poisson(transitions, rewards)
        rows = transitions / transitions.sum(axis=2, keepdims=True)
        return states**2 * arms.stationary**2 * arms.step_variance, *rows

    def ours(transitions, rewards):
        return (direction * jt.optimal_design(jt.Model(transitions, rewards)).kappa).sum()

    plain = jax.grad(ours, (0, 1))
    jitted = jax.jit(plain)
    given, pull_back = jax.vjp(inputs, transitions, rewards)
    timers = {}
    for name, solver, prepare in (
        ("Moreau, under `jit`", "MOREAU", jax.jit),
        ("diffcp", "DIFFCP", None),
    ):
        layer = CvxpyLayer(problem, [weights, *chains], [kappa], solver=solver)
        theirs = jax.grad(
            lambda given, layer=layer: (direction * layer(*given)[0]).sum() / (2 * states)
        )
        theirs = prepare(theirs) if prepare else theirs
        slopes = zip(pull_back(theirs(given)), jitted(transitions, rewards), strict=True)
        for found, expected in slopes:
            np.testing.assert_allclose(found, expected, atol=0.01 * abs(expected).max())
        timers[name] = lambda theirs=theirs: seconds(lambda: theirs(given))
    inside, outside, *peers = best_of_each(
        lambda: seconds(lambda: jitted(transitions, rewards)),
        lambda: seconds(lambda: plain(transitions, rewards)),
        *timers.values(),
    )
    print_heading(f"gradient of κ*, S = {states}", "time", "ratio")
    for solver, time in zip(timers, peers, strict=True):
        print_row(f"cvxpylayers, {solver}", duration(time), "")
    for name, time in ("ours, under `jit`", inside), ("ours, without `jit`", outside):
        print_row(name, duration(time), f"{min(peers) / time:.0f}×")


def exact_errors(steps=20_000):
    """A simulation gets the replications that estimate its MSE to 1%, in float32."""
    model, windows = jt.models.hu_wager(), np.arange(60, 2060, 10)
    single = jax.tree.map(lambda leaf: leaf.astype(np.float32), model)
    print_heading("200 windows", "by `vmap`", "in a loop", "simulated", "ratio")
    for name, order, estimator in (
        ("alternating, average", "alternating", SampleAverage()),
        ("random, burn-in 50", "random", SampleAverage(50)),
        ("random, Horvitz–Thompson", "random", HorvitzThompson(50)),
    ):

        def error(window, order=order, estimator=estimator):
            return jt.exact_error(model, Switchback(window, order), estimator, steps=steps)

        exact = jax.vmap(error)(windows)
        needed = 1e4 * exact.variance * (2 * exact.variance + 4 * exact.bias**2) / exact.mse**2

        def run(order=order, estimator=estimator):
            design = Switchback(500, order)
            return jt.simulate(KEY, single, design, estimator, steps=steps, replications=4096)

        squares = np.square(run().estimate - float(jt.treatment_effect(model)))
        assert abs(squares.mean() - error(500).mse) < 4.5 * squares.std() / 64
        mapped, looped, simulated = best_of_each(
            lambda: seconds(lambda: jax.vmap(error)(windows)),
            lambda: seconds(lambda: [error(window) for window in windows.tolist()]),
            lambda needed=needed: seconds(run) * float(needed.sum()) / 4096,
        )
        times = map(duration, (mapped, looped, simulated))
        print_row(name, *times, f"{simulated / max(mapped, looped):.0f}×")


def constrained(states):
    import cvxpy as cp
    from against_peers import clarabel_problem

    transitions, rewards = random_chains(2, states)
    model, free = jt.Model(transitions, rewards), clarabel_problem(transitions, rewards)
    others = {"max_treated": 0.3, "min_probability": 0.15}
    budget = float(jt.optimal_design(model, jt.Constraints(**others)).lost_reward) - 0.05
    limits, (kappa,) = jt.Constraints(**others, max_lost_reward=budget), free.variables()
    best = float(jt.solve_poisson(transitions, rewards).gain.max())
    rules = [cp.sum(kappa[1]) <= 0.3, best - cp.sum(cp.multiply(kappa, rewards)) <= budget]
    rules += [kappa[arm] >= 0.15 * (kappa[0] + kappa[1]) for arm in range(2)]
    problem = cp.Problem(free.objective, free.constraints + rules)

    def solver_time():
        problem.solve(solver=cp.CLARABEL)
        return problem.solver_stats.solve_time

    ours, theirs = best_of_each(
        lambda: seconds(lambda: jt.optimal_design(model, limits)), solver_time
    )
    # Clarabel stops short on large models, so our answer is checked in its problem instead.
    peer_value, kappa.value = problem.value, np.asarray(jt.optimal_design(model, limits).kappa)
    assert max(np.max(rule.violation()) for rule in problem.constraints) < 1e-12
    assert problem.objective.value <= peer_value * (1 + 1e-4)
    print_row(f"S = {states}", duration(theirs), duration(ours), f"{theirs / ours:.1f}×")


def tuning():
    model, adam = jt.models.hu_wager(), optax.adam(0.1)
    free = jt.objectives.variance(model), Markov(Bernoulli().init(model, 1))
    windows = jt.objectives.mse(model, steps=20_000), (Switchback(100), SampleAverage(10))
    print_heading("`hu_wager()`", "first call", "again")
    for name, work in (
        ("`tune`, a free policy", lambda: jt.tune(*free, adam, progress=False)),
        ("`tune`, window, burn-in and share", lambda: jt.tune(*windows, adam, progress=False)),
        ("`frontier`", lambda: jt.frontier(model)),
        ("`steps_needed`", lambda: jt.steps_needed(model, *windows[1], width=2.0)),
    ):
        jax.clear_caches()
        print_row(name, duration(seconds(work)), duration(seconds(work)))


def constraints():
    warnings.filterwarnings("ignore", "Solution may be inaccurate")
    print_heading("all three constraints", "Clarabel", "ours", "ratio")
    for states in 32, 128, 512:
        constrained(states)
