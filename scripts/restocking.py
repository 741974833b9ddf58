"""Write a model file for a bike station: its fitted chain, and the same chain with restocking.

    python scripts/restocking.py readings.csv STATION station.npz
    jaxtemporal compare station.npz

The CSV has one row a reading, in order, and a column of available bikes for each station. The
reward is 1 while a bike is available.
"""

import argparse
import csv
from pathlib import Path

import jax
import numpy as np

import jaxtemporal as jt

# While at most LOW bikes are left, a van comes with this chance a step and leaves DELIVERY more.
LOW, VAN, DELIVERY = 2, 0.02, 8


def restocking_model(bikes):
    """Only the counts that were seen become states, so the van stops at the nearest of them."""
    counts, states = np.unique(bikes, return_inverse=True)
    tally = jt.Tally.from_path(states, np.zeros(len(bikes) - 1), bikes[:-1] > 0)
    usual = np.asarray(jt.fit(tally).transitions[0])
    refilled = abs(counts[:, None] + DELIVERY - counts).argmin(axis=1)
    van = np.where(counts <= LOW, VAN, 0)[:, None]
    restocked = (1 - van) * usual + van * usual[refilled]
    return {"transitions": [usual, restocked], "rewards": [counts > 0] * 2, "version": 1}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("readings", type=Path)
    parser.add_argument("station")
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    with options.readings.open(newline="", encoding="utf-8-sig") as stream:
        readings = csv.DictReader(stream)
        if options.station not in readings.fieldnames:
            parser.error(f"the columns are {', '.join(readings.fieldnames)}")
        bikes = np.array([int(row[options.station]) for row in readings])
    jax.config.update("jax_enable_x64", True)
    np.savez(options.output, **restocking_model(bikes))
