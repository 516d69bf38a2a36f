"""Writes a file whole or not at all."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path


def write_text(file: Path, text: str) -> None:
    """Writes UTF-8. After a kill or a full disk, the file holds its old content or the new."""
    if file.exists() and not file.is_file():  # a pipe or a terminal cannot be replaced
        file.write_text(text, encoding="utf-8")
        return
    file = file.resolve()
    partial = file.with_name(f".{file.name}.partial-{uuid.uuid4().hex[:8]}")
    try:
        with partial.open("x", encoding="utf-8") as stream:
            if file.exists():
                shutil.copymode(file, partial)
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
