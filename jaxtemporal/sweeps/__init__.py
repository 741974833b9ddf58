"""Many simulations at once: their scores, their table, and their files."""
