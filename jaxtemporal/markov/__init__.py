"""Models, tallies, class structure, stationary laws and Poisson's equation."""
