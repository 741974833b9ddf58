"""Standard streams that survive a narrow encoding, and a reader who has gone."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO


class _Tolerant:
    """A stream that spells out what its encoding lacks, and falls silent if its pipe is closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        try:
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()
        except OSError as error:
            # Python would otherwise fail again on the unsent text, as it exits.
            with contextlib.suppress(OSError), Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            # Windows reports a closed pipe as an invalid argument.
            if not isinstance(error, BrokenPipeError) and error.errno != errno.EINVAL:
                raise OSError(error.errno, error.strerror, self._stream.name) from error
        return len(text)


@contextlib.contextmanager
def tolerant_streams() -> Iterator[None]:
    out: Any
    err: Any
    out, err = (stream and _Tolerant(stream) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield
