"""Makes a checkpoint's folder appear whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from transformer_engine.pytorch.serving.files import CONFIG, INDEX, MODELOPT_CONFIG, SHARDS, SINGLE

_OF_A_CHECKPOINT = (CONFIG, MODELOPT_CONFIG, SINGLE, INDEX, SHARDS)


def as_folder(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"folder must be a path, not {folder!r:.80}")
    return Path(folder).expanduser()


def _check_target(folder: Path, overwrite: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise NotADirectoryError(f"folder is {folder}, which is a file")
    if not overwrite and any(folder.iterdir()):
        raise FileExistsError(
            f"folder {folder} is not empty; choose another, or pass overwrite=True to replace the "
            "checkpoint in it"
        )
    if os.path.ismount(folder) or Path.cwd().is_relative_to(folder):
        raise ValueError(
            f"folder {folder} is a mount point or holds the working directory, so it cannot be "
            "replaced in one step; name a new folder inside it"
        )


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _carry_over(old: Path, new: Path) -> None:
    """Gives `new` all that `old` holds besides a checkpoint."""

    def replaced(parent: str, names: list[str]) -> list[str]:
        places = {name: Path(parent, name).relative_to(old) for name in names}
        return [
            name
            for name, place in places.items()
            if (new / place).is_file()
            or (len(place.parts) == 1 and any(map(place.match, _OF_A_CHECKPOINT)))
        ]

    shutil.copytree(old, new, True, replaced, _link_or_copy, dirs_exist_ok=True)


def _flush(folder: Path) -> None:
    for file in filter(Path.is_file, folder.iterdir()):
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())


@contextlib.contextmanager
def replacing(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder beside `folder`, which takes its place if nothing is raised."""
    folder = folder.resolve()
    _check_target(folder, overwrite)
    tag = uuid.uuid4().hex[:8]
    new, old = (folder.with_name(f"{folder.name}.{role}-{tag}") for role in ("partial", "old"))
    new.mkdir(parents=True)
    try:
        yield new
        _flush(new)
        _check_target(folder, overwrite)  # it may have been filled meanwhile
        if folder.exists():
            _carry_over(folder, new)
            folder.rename(old)
        new.rename(folder)
    except BaseException:
        if old.exists() and not folder.exists():
            old.rename(folder)
        shutil.rmtree(new, ignore_errors=True)
        raise
    shutil.rmtree(old, ignore_errors=True)
