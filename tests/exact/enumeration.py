"""An estimator's moments from every path of a tiny experiment, without the package."""

import itertools

import numpy as np


def enumerate_runs(model, law, policy, openings, steps, alternating=False):
    """Each run's chance, states, arms, the step that opened each step's window, and its chance."""
    arms, states = policy.shape
    paths = np.array(list(itertools.product(range(states), repeat=steps + 1)))
    window = np.searchsorted(openings, np.arange(steps), "right") - 1
    choices = itertools.product(range(arms), repeat=len(openings))
    for choice in [np.arange(len(openings)) % arms] if alternating else choices:
        arm = np.array(choice)[window]
        drawn = np.ones((len(paths), len(openings)))
        if not alternating:
            drawn = policy[np.array(choice)[None], paths[:, openings]]
        edges = arm[None], paths[:, :-1], paths[:, 1:]
        chance = (
            law[paths[:, 0]] * drawn.prod(axis=1) * np.asarray(model.transitions)[edges].prod(1)
        )
        paid, noise = (np.asarray(each)[edges] for each in (model.rewards, model.reward_variance))
        yield chance, arm, window, drawn, paid, noise


def moments(runs, weigh, arms):
    """The mean and variance of each estimate, given each step's weight in its arm's mean."""
    mean, square = np.zeros((2, arms - 1))
    for chance, arm, window, drawn, paid, noise in runs:
        weights = weigh(arm, window, drawn)
        for treated in range(1, arms):
            signed = weights * ((arm == treated) * 1.0 - (arm == 0))
            estimate = (signed * paid).sum(axis=1)
            mean[treated - 1] += chance @ estimate
            square[treated - 1] += chance @ (estimate**2 + (signed**2 * noise).sum(axis=1))
    return np.squeeze(mean), np.squeeze(square - mean**2)


def horvitz_thompson(lag):
    def weigh(arm, window, drawn):
        weights = np.zeros((len(drawn), len(arm)))
        for step in range(lag, len(arm)):
            if (arm[step - lag : step + 1] == arm[step]).all():
                weights[:, step] = 1 / drawn[:, window[step - lag] : window[step] + 1].prod(axis=1)
        return weights / (len(arm) - lag)

    return weigh


def burnt_in(lag):
    def weigh(arm, window, drawn):
        kept = np.arange(len(arm)) - np.searchsorted(window, window) >= lag
        return np.broadcast_to(kept / np.bincount(arm, kept)[arm], (len(drawn), len(arm)))

    return weigh
