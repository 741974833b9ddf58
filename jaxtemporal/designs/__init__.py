"""Rules for assigning arms to steps."""

from ._bernoulli import Bernoulli
from ._contract import DRAW, HOLD, Design, StatefulDesign
from ._markov import Markov
from ._online import Online
from ._optimal_switchback import OptimalSwitchback
from ._oracle import Oracle
from ._regenerative import OnlineRegenerative, Regenerative
from ._switchback import Switchback

__all__ = [
    "DRAW",
    "HOLD",
    "Bernoulli",
    "Design",
    "Markov",
    "Online",
    "OnlineRegenerative",
    "OptimalSwitchback",
    "Oracle",
    "Regenerative",
    "StatefulDesign",
    "Switchback",
]
