"""Solvers for large sparse chains: a band, fronts or iteration, as the pattern allows."""
