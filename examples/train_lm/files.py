"""Read the text, and make sure that the results can be written."""

import codecs
import contextlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from options import RANK, InputError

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
    skipped: dict[str, str]  # by path: the reason


class Skipped(Exception):
    """Says why a file or folder gives no text."""


def read_text(path: Path | None, max_bytes: int) -> Text:
    """Join the text files at `path`, or Python's library sources, in sorted order.

    Whatever is left out of `path` is named on standard error.
    """
    source = path or Path(sysconfig.get_path("stdlib"))
    content, files, skipped = bytearray(), 0, {}
    for file in _walk(source) if source.is_dir() else [source]:
        if path is None and file.suffix != ".py":
            continue
        try:
            if file != source:
                _check_wanted(file)
            if len(content) > max_bytes:
                raise Skipped("beyond the limit on the text's size")
            # One byte over the limit tells a cut from an exact fit.
            content += _read(file, max_bytes + 1 - len(content))
            files += 1
        except Skipped as reason:
            if path is not None:
                skipped[str(file)] = str(reason)
        except OSError as error:
            raise InputError("--data", f"cannot read {file}: {error.strerror}") from None

    if RANK == 0:
        for name, why in skipped.items():
            print(f"Skipped {name}: {why}", file=sys.stderr)
    if not content:
        raise InputError("--data", f"no text in {source}")
    return Text(source, content[:max_bytes], files, len(content) > max_bytes, skipped)


def _walk(folder: Path) -> Iterator[Path]:
    """Yield every file below `folder`, and every folder there that is not entered."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise InputError("--data", f"cannot read {folder}: {error.strerror}") from None
    entered = []
    for path in paths:
        is_unwanted = path.name.startswith(".") or path.name in SKIPPED_FOLDERS
        if path.is_dir() and not path.is_symlink() and not is_unwanted:
            entered.append(path)
        else:
            yield path
    for path in entered:
        yield from _walk(path)


def _check_wanted(path: Path) -> None:
    if path.name.startswith("."):
        raise Skipped("hidden")
    if path.is_dir():
        raise Skipped("a link to a folder" if path.is_symlink() else "installed or compiled code")
    if not path.is_file():
        raise Skipped("not a regular file")


def _read(file: Path, limit: int) -> bytearray:
    """Return up to `limit` bytes, without UTF-8's byte order mark."""
    with file.open("rb") as stream:
        content = bytearray(stream.read(BINARY_PROBE_BYTES).removeprefix(codecs.BOM_UTF8))
        if not content:
            raise Skipped("empty")
        if 0 in content or content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise Skipped("binary or UTF-16; save text as UTF-8")
        while len(content) < limit and (chunk := stream.read(2**20)):
            content += chunk
    return content[:limit]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path that is renamed to `path` only once it is written whole."""
    partial = _partial(path)
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _partial(path: Path) -> Path:
    return path.with_stem(f".{path.stem}.partial-{os.getpid()}")


def prepare_output(folder: Path) -> None:
    """Fail now rather than after the training, and leave an earlier run's files as they are."""
    for path in (folder / PLOT_NAME, folder / JSON_NAME):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if path.exists():
                path.open("ab").close()
            _partial(path).touch()
            _partial(path).unlink()
        except OSError as error:
            raise InputError("--out", f"cannot write {path}: {error.strerror}") from None
