"""Write the two example logs. In both, a discount wins orders but uses up the drivers."""

from datetime import datetime, timedelta

import jax
import numpy as np

import jaxtemporal as jt

DRIVERS, STEPS, WINDOW = 10, 14 * 288, 6
DEMAND, FARES, RETURN = np.array([0.45, 0.65]), np.array([12.0, 10.5]), 0.05


def city():
    """The state is the number of idle drivers. In a step one may come back, and one take a ride."""
    transitions = np.zeros((2, DRIVERS + 1, DRIVERS + 1))
    rides = np.zeros_like(transitions)
    for idle in range(DRIVERS + 1):
        taken, back = DEMAND * idle / (idle + 1), RETURN * (DRIVERS - idle)
        for ride, chance in (0, 1 - taken), (1, taken):
            for returned, odds in (0, 1 - back), (1, back):
                following = np.clip(idle - ride + returned, 0, DRIVERS)
                transitions[:, idle, following] += chance * odds
                rides[:, idle, following] += ride * chance * odds
    return jt.Model(transitions, rides / np.maximum(transitions, 1e-30))


def write_rides():
    """A finite Markov chain."""
    model, random, lines = city(), np.random.default_rng(0), []
    for key, name in zip(jax.random.split(jax.random.key(0)), ("north", "south"), strict=True):
        path = jt.sample_path(key, model, jt.designs.Switchback(WINDOW), steps=STEPS)
        idle, arms, chances = map(np.asarray, path)
        rides = random.random(STEPS) < chances
        revenue = rides * FARES[arms] * random.gamma(9, 1 / 9, STEPS)
        for step, arm in enumerate(arms):
            time = datetime(2026, 2, 2) + step * timedelta(minutes=5)
            lines.append(
                f"{time:%Y-%m-%d %H:%M},{name},{('control', 'discount')[arm]},{idle[step]},"
                f"{int(rides[step])},{revenue[step]:.3g}\n"
            )
    jt.EXAMPLE_LOG.write_text("time,city,arm,idle,rides,revenue\n" + "".join(sorted(lines)))
    print(f"The true effect on rides is {jt.treatment_effect(model):.4f} a step.")


def deliveries(random, arms):
    """Ten-minute steps in regions of unequal size, with meal peaks and unlogged spells of demand.

    A courier takes an order out and then rides back. The longer the quoted wait, the fewer order.
    """
    size = np.array([30, 55, 90])
    spell, out, back, wait = np.zeros(3), 0 * size, 0 * size, np.full(3, 25.0)
    for step, arm in enumerate(arms):
        hour, day = step % 144 / 6, step // 144
        meals = 0.35 + np.exp(-((hour - 12.5) ** 2) / 6) + 1.4 * np.exp(-((hour - 19) ** 2) / 8)
        spell = 0.97 * spell + 0.03 * random.normal(size=3)
        visits = random.poisson(size * meals * (1.2 if day % 7 > 3 else 1) * np.exp(spell))
        orders = random.binomial(visits, 0.5 * (1 + 0.2 * arm) * np.exp(-(wait - 15) / 25))
        yield wait, visits, orders
        delivered = random.binomial(out, 0.4)
        out, back = out + orders - delivered, random.binomial(back, 0.6) + delivered
        wait = 0.5 * wait + 0.5 * (15 + 11 * ((out + back) / (size * (0.3 + meals))) ** 2)


def write_deliveries(steps=14 * 144, window=3):
    """A daily cycle, a continuous state, and more that is not logged."""
    random, lines = np.random.default_rng(0), []
    arms = random.integers(2, size=(steps // window, 3)).repeat(window, axis=0)
    for step, columns in enumerate(deliveries(random, arms)):
        time = datetime(2026, 2, 2) + step * timedelta(minutes=10)
        regions = zip(("east", "north", "south"), arms[step], *columns, strict=True)
        for name, arm, wait, visits, orders in regions:
            revenue = random.gamma(6 * orders, (24, 21.5)[arm] / 6)
            lines.append(
                f"{time:%Y-%m-%d %H:%M},{name},{('control', 'discount')[arm]},{wait:.1f},{visits},"
                f"{orders},{revenue:.0f}\n"
            )
    jt.DELIVERY_LOG.write_text("time,region,arm,wait,visits,orders,revenue\n" + "".join(lines))
    control, discount = (
        np.mean([x[2] for _ in range(200) for x in deliveries(random, np.full((steps, 3), arm))])
        for arm in (0, 1)
    )
    print(f"The true effect on orders is {discount - control:.2f} a step.")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    write_rides()
    write_deliveries()
