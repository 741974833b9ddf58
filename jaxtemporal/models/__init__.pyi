from ._daily_queue import daily_queue
from ._hu_wager import hu_wager
from ._marketplace import marketplace
from ._queue import queue
from ._rental import rental
from ._ride_hailing import ride_hailing
from ._rings import ring, shortcut_ring
from ._two_state import two_state

__all__ = [
    "daily_queue",
    "hu_wager",
    "marketplace",
    "queue",
    "rental",
    "ride_hailing",
    "ring",
    "shortcut_ring",
    "two_state",
]
