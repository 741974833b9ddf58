"""From a frame or a file to a `Log`. Importing this loads Polars."""

from ._read import read_log, read_logs

__all__ = ["read_log", "read_logs"]
