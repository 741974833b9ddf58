"""Ready-made models, as differentiable functions of their parameters."""

from ._hu_wager import hu_wager
from ._queue import queue
from ._rental import rental
from ._rings import ring, shortcut_ring
from ._two_state import two_state

__all__ = ["hu_wager", "queue", "rental", "ring", "shortcut_ring", "two_state"]
