"""How a build reports a request that it cannot serve."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


class BuildError(RuntimeError):
    """The build cannot go on; the message says what to change."""


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Ends the program with a BuildError's message, which a traceback would bury."""
    try:
        yield
    except BuildError as error:
        raise SystemExit(f"error: {error}") from None
