"""Read the text, and make sure that the results can be written."""

import os
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from options import InputError

PLOT_NAME = "loss.png"
JSON_NAME = "results.json"
SKIPPED_FOLDERS = {"site-packages", "dist-packages", "__pycache__"}
BINARY_PROBE_BYTES = 8192


@dataclass(frozen=True)
class Text:
    source: Path
    content: bytearray
    files: int
    truncated: bool


def read_text(path: Path | None, max_bytes: int) -> Text:
    """Join the text files at `path`, or Python's library sources, in sorted order."""
    source = path or Path(sysconfig.get_path("stdlib"))
    suffix = "" if path else ".py"

    content = bytearray()
    files = 0
    for file in _walk(source, suffix) if source.is_dir() else [source]:
        try:
            # One byte over the limit tells a cut from an exact fit.
            piece = _read_unless_binary(file, max_bytes + 1 - len(content))
        except OSError as error:
            raise InputError("--data", f"cannot read {file}: {error.strerror}") from None
        if piece:
            content += piece
            files += 1
        if len(content) > max_bytes:
            break

    if not content:
        raise InputError("--data", f"no text in {source} (binary and hidden files are skipped)")
    return Text(source, content[:max_bytes], files, truncated=len(content) > max_bytes)


def _walk(folder: Path, suffix: str) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(
            name for name in folders if not name.startswith(".") and name not in SKIPPED_FOLDERS
        )
        for name in sorted(names):
            file = Path(parent, name)
            if name.endswith(suffix) and not name.startswith(".") and file.is_file():
                yield file


def _read_unless_binary(file: Path, limit: int) -> bytearray:
    """Return up to `limit` bytes, or none if a NUL near the start marks the file as binary."""
    with file.open("rb") as stream:
        content = bytearray(stream.read(BINARY_PROBE_BYTES))
        if 0 in content:
            return bytearray()
        while len(content) < limit and (chunk := stream.read(2**20)):
            content += chunk
    return content[:limit]


def prepare_output(folder: Path) -> None:
    """Fail now rather than after the training, and leave an earlier run's files as they are."""
    for path in (folder / PLOT_NAME, folder / JSON_NAME):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            existed = path.exists()
            path.open("ab").close()
            if not existed:
                path.unlink()
        except OSError as error:
            raise InputError("--out", f"cannot write {path}: {error.strerror}") from None
