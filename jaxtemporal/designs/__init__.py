"""Rules for assigning arms to steps."""

from ._bernoulli import Bernoulli
from ._contract import DRAW, HOLD, Design
from ._markov import Markov
from ._oracle import Oracle
from ._switchback import Switchback

__all__ = ["DRAW", "HOLD", "Bernoulli", "Design", "Markov", "Oracle", "Switchback"]
