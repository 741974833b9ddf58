"""Rules for assigning arms to steps."""

from .._base import Domain
from ._coins import Bernoulli, Markov
from ._contract import DRAW, HOLD, Design, Schedule, Scheduled, StatefulDesign, adapts, check_design
from ._contract import FeatureDesign, draws_windows, has_rule, runs_on_features, schedule_of
from ._online import Online
from ._oracle import Oracle
from ._policy import Policy
from ._regenerative import OnlineRegenerative, Regenerative
from ._switchback import OptimalSwitchback, Switchback

__all__ = [
    "DRAW",
    "HOLD",
    "Bernoulli",
    "Design",
    "Domain",
    "FeatureDesign",
    "Markov",
    "Online",
    "OnlineRegenerative",
    "OptimalSwitchback",
    "Oracle",
    "Policy",
    "Regenerative",
    "Schedule",
    "StatefulDesign",
    "Switchback",
]
