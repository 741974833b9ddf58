from ._examples import hu_wager, ring, shortcut_ring, two_state
from ._markets import marketplace, rental
from ._queues import daily_queue, drifting_queue, queue
from ._ride_hailing import ride_hailing

__all__ = [
    "daily_queue",
    "drifting_queue",
    "hu_wager",
    "marketplace",
    "queue",
    "rental",
    "ride_hailing",
    "ring",
    "shortcut_ring",
    "two_state",
]
