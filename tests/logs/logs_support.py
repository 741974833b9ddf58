import jax
import numpy as np
import pandas as pd

import jaxtemporal as jt

COLUMNS = {"time": "time", "arm": "arm", "metric": "y"}
EXAMPLE = {"time": "time", "unit": "city", "state": "idle"}


def switchback(seed=0, units=3, steps=720, window=12, arms=2, shared=False):
    """Ten-minute steps, with a daily cycle, a covariate, and noise that windows share."""
    random = np.random.default_rng(seed)
    unit, tick = np.divmod(np.arange(units * steps), steps)
    period = tick // window
    cluster = period if shared else unit * steps + period
    arm, x = random.integers(arms, size=cluster.max() + 1)[cluster], random.normal(size=len(tick))
    noise = random.normal(size=cluster.max() + 1)[cluster] + random.normal(size=len(tick))
    time = pd.Timestamp("2026-03-02") + pd.to_timedelta(10 * tick, "min")
    y = 10 + 0.5 * arm + x + unit + np.sin(2 * np.pi * tick / 144) + noise
    columns = {"time": time, "unit": unit, "arm": arm, "y": y, "x": x, "cluster": cluster}
    return pd.DataFrame(columns | {"age": tick % window, "n": 1 + random.poisson(3, len(tick))})


def usual(result, name):
    """A column of the usual regression's rows."""
    methods = "difference in means", "regression"
    return np.array([row[name] for row in result.table() if row["method"] in methods])


def simulated(model, design, steps=40_000, seed=0):
    states, arms, rewards = jax.device_get(
        jt.sample_path(jax.random.key(seed), model, design, steps=steps)
    )
    return pd.DataFrame({"time": np.arange(steps), "arm": arms, "y": rewards, "x": states[:-1]})
