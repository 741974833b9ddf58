"""Figures, drawn with Matplotlib."""

import lazy_loader

# The names are in __init__.pyi. Each loads on first use, since `report` needs all of `logs`.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
