"""The figure of a frontier."""

import numpy as np
from matplotlib.axes import Axes

from ..optimal import Frontier
from ._style import finish


def frontier(axes: Axes, result: Frontier) -> None:
    """The least variance against the reward lost, with the design of least variance marked."""
    order = np.argsort(result.lost_reward)
    lost, variance = np.asarray(result.lost_reward)[order], np.asarray(result.variance)[order]
    axes.plot(lost, variance, ".-", label="best design for the budget")
    least = np.nanargmin(variance)
    axes.plot(lost[least], variance[least], "o", color="C3", label="least variance")
    axes.set(
        xlabel="reward lost a step, against the best arm", ylabel="n · variance", ylim=(0, None)
    )
    finish(axes, "What precision costs", legend_columns=2)
