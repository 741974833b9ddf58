"""Rules for assigning arms to steps."""

from ._bernoulli import Bernoulli
from ._contract import DRAW, HOLD, Design, StatefulDesign, adapts, has_rule
from ._markov import Markov
from ._online import Online
from ._optimal_switchback import OptimalSwitchback, Scheduled
from ._oracle import Oracle, Steered
from ._planning import known_model
from ._regenerative import Cycling, OnlineRegenerative, Regenerative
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
