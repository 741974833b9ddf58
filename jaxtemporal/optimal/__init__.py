"""The variance formula, the set K of occupancies, and the optimal design."""
