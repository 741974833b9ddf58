"""From a history or a pilot to a design."""

from ._plan import plan
from ._result import Plan
