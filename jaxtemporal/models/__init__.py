"""Ready-made models, as differentiable functions of their parameters."""

import lazy_loader

# The public names are in __init__.pyi. Each loads on first use, so that `--help` needs no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
