"""The `jaxtemporal` command."""

import pkgutil
import sys
from collections.abc import Sequence

from ._arguments import parse


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = parse(arguments)
    try:
        import jax

        with jax.enable_x64(True):
            pkgutil.resolve_name(options.run)(options)
    except (ValueError, MemoryError, OSError) as error:
        print(f"jaxtemporal: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
