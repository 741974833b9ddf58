"""The store of compiled programs, which releases those that were used least recently.

JAX keeps a program for as long as its function lives. Each kernel takes about 80 KB and up to three
memory maps, of which Linux usually allows 65,530. So every shape gets a function of its
own, which can be dropped. Time is counted in the kernels that the process has compiled, so nothing
is released while nothing new is compiled.
"""

import dataclasses
import gc
import sys
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax

from ._devices import local_devices

# A program goes when this many kernels have been compiled since its last use: about 1 GB of them.
_KEPT_KERNELS = 12_000
# What a program takes besides its kernels, in kernels.
_OVERHEAD = 4
# Of the memory maps that the system allows.
_MOST_SHARE = 0.75


@dataclasses.dataclass(slots=True)
class _Entry:
    function: Callable[..., Any]
    used: int


class _Store:
    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._lock = threading.RLock()
        self._counted: set[Hashable] = set()
        self._now = self._released = self._swept = 0
        self._listening = False

    def fetch(self, key: Hashable, make: Callable[[], Callable], renew: bool) -> Callable[..., Any]:
        """The function kept under this key, or a new one. `renew` counts this as a use."""
        if (entry := self._entries.get(key)) is None:
            with self._lock:
                if not self._listening:
                    jax.monitoring.register_event_duration_secs_listener(self._on_event)
                    self._listening = True
            entry = self._entries.setdefault(key, _Entry(make(), self._now))
        if renew:
            entry.used = self._now
        return entry.function

    def _on_event(self, event: str, duration_secs: float, **details: object) -> None:
        if event != "/jax/core/compile/backend_compile_duration":
            return
        with self._lock:
            programs = local_devices()[0].client.live_executables()
            live = {(id(each), each.fingerprint): each for each in programs}
            self._now += sum(_kernels(live[key]) for key in live.keys() - self._counted)
            self._counted = set(live)
            del programs, live
            if self._now - self._released > _KEPT_KERNELS // 8:
                self._released = self._now
                self._release()

    def _release(self) -> None:
        # A thread that is running one of these holds its own reference.
        for key, entry in self._entries.copy().items():
            if self._now - entry.used > _KEPT_KERNELS:
                self._entries.pop(key, None)
        if self._now - self._swept > 2 * _KEPT_KERNELS:
            self._swept = self._now
            _clear_small_programs()
        # The rest are in constant use, or the user's. Compiling them again is better than a crash.
        if _share_of_maps() > _MOST_SHARE:
            jax.clear_caches()


def _kernels(program: Any) -> int:
    try:
        return _OVERHEAD + sum(len(module.computations()) for module in program.hlo_modules())
    except RuntimeError:
        # Not every back end shows what it compiled.
        return _OVERHEAD


def _share_of_maps() -> float:
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_bytes())
        return Path("/proc/self/maps").read_bytes().count(b"\n") / limit
    except OSError:
        return 0


def _clear_small_programs() -> None:
    """Release JAX's eager operations and the package's plain `jit`s, whose uses cannot be seen."""
    package = __name__.partition(".")[0]
    modules = [each for name, each in sys.modules.copy().items() if name.startswith(f"{package}.")]
    ours = {id(value) for module in modules for value in vars(module).copy().values()}
    jitted: Any = type(jax.jit(_kernels))
    for each in gc.get_referrers(jitted):
        if type(each) is jitted and (id(each) in ours or str(each.__module__).startswith("jax.")):
            each.clear_cache()


fetch_program = _Store().fetch
