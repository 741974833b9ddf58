"""Time jaxtemporal, and print Markdown tables. Times are the best of several warm runs, in turns.

Name sections to run only those: memory, designs, sweeps, simulation, poisson, kappa, control.
The last four need the `benchmark` extra.
"""

import sys

import designs_and_sweeps
import jax

OWN = "memory", "designs", "sweeps"
AGAINST_PEERS = "simulation", "poisson", "kappa", "control"

if __name__ == "__main__":
    sections = sys.argv[1:] or [*OWN, *AGAINST_PEERS]
    if unknown := set(sections) - {*OWN, *AGAINST_PEERS}:
        sys.exit(f"There is no section {unknown.pop()!r}.\n\n{__doc__}")
    for name in OWN:
        if name in sections:
            getattr(designs_and_sweeps, name)()
    if set(sections) & set(AGAINST_PEERS):
        import against_peers

        against_peers.main(sections)
    print(f"\nJAX {jax.__version__} on {jax.devices()[0].device_kind}")
