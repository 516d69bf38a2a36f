"""Keeps the recordings of `sequences` and `batches`.

A form is a function with all that its recording depends on, except for a batch's row counts.
"""

from __future__ import annotations

from collections.abc import Hashable

import torch

from transformer_engine.pytorch.linear.recording import Recording
from transformer_engine.pytorch.quant import native
from transformer_engine.pytorch.quant.native.gemms import uses_cublaslt
from transformer_engine.pytorch.quant.routes import backend_for

MAX_REMEMBERED = 16384  # experts come with thousands of different token counts
ByRows = dict[int | None, Recording]  # None where the form has the row count


class _Recordings:
    """Forgets everything once it holds MAX_REMEMBERED forms and recordings."""

    def __init__(self) -> None:
        self.by_form: dict[Hashable, ByRows] = {}
        self._size = 0

    def admit(self, form: Hashable) -> None:
        """Only a form that has run the usual way, with all its checks, may be recorded."""
        self._make_room()
        self.by_form[form] = {}

    def add(self, known: ByRows, rows: int | None, recording: Recording) -> None:
        """`known` stays whole for the caller, even if this forgets its form."""
        self._make_room()
        known[rows] = recording

    def forget(self) -> None:
        self.by_form.clear()
        self._size = 0

    def _make_room(self) -> None:
        if self._size >= MAX_REMEMBERED:
            self.forget()
        self._size += 1


RECORDINGS = _Recordings()


def has_recordings(device: torch.device) -> bool:
    return backend_for(device).NAME == native.NAME and uses_cublaslt(device)
