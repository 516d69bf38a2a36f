"""Makes a checkpoint's folder appear whole or not at all.

An export works in FOLDER.partial-TAG, beside the folder. It writes the checkpoint to `new` in
there, and holds a lock on `lock`, by which a later export tells a running one from a killed one.
"""

from __future__ import annotations

import contextlib
import ctypes
import glob
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

from transformer_engine.pytorch.serving.files import checkpoint_files

_AT_FDCWD = -100
_EXCHANGE = 2  # Linux's RENAME_EXCHANGE, and macOS's RENAME_SWAP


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
    outdated = checkpoint_files(old)

    def replaced(parent: str, names: list[str]) -> list[str]:
        places = {name: Path(parent, name).relative_to(old) for name in names}
        return [
            name
            for name, place in places.items()
            if (new / place).is_file() or str(place) in outdated
        ]

    shutil.copytree(old, new, True, replaced, _link_or_copy, dirs_exist_ok=True)


def _flush(folder: Path) -> None:
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step. False if the system or its file system cannot."""
    if sys.platform == "win32":
        return False
    libc, one, other = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(_AT_FDCWD, one, _AT_FDCWD, other, _EXCHANGE) == 0)
    return hasattr(libc, "renamex_np") and libc.renamex_np(one, other, _EXCHANGE) == 0


def _workspaces(folder: Path) -> list[Path]:
    return sorted(folder.parent.glob(f"{glob.escape(folder.name)}.partial-{'[0-9a-f]' * 8}"))


@contextlib.contextmanager
def _locked(workspace: Path) -> Iterator[bool]:
    """Yields whether the lock was taken. Some network file systems have no locks."""
    from filelock import FileLock

    with contextlib.ExitStack() as holding:
        try:
            holding.enter_context(FileLock(workspace / "lock", timeout=0))
        except (OSError, NotImplementedError):  # filelock's Timeout is an OSError
            is_taken = False
        else:
            is_taken = True
        yield is_taken


def _clear(workspace: Path, folder: Path) -> None:
    """Removes a workspace, after putting back a checkpoint that it had moved aside."""
    old = workspace / "old"
    if old.is_dir() and (workspace / "new").is_dir():
        if folder.exists() and any(folder.iterdir()):
            return  # something else has taken the name, and `old` may hold a user's only copies
        with contextlib.suppress(FileNotFoundError):
            folder.rmdir()
        old.rename(folder)
    shutil.rmtree(workspace, ignore_errors=True)


def current(folder: Path) -> Path:
    """The folder, or where it lies while an export that had to move it aside has not finished."""
    if folder.exists():
        return folder
    moved = (workspace / "old" for workspace in _workspaces(folder.resolve()))
    return next(filter(Path.is_dir, moved), folder)


@contextlib.contextmanager
def replacing(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `folder` if nothing is raised."""
    folder = folder.resolve()
    for left in _workspaces(folder):
        with _locked(left) as is_abandoned:
            pass
        if is_abandoned:
            _clear(left, folder)
    _check_target(folder, overwrite)

    workspace = folder.with_name(f"{folder.name}.partial-{uuid.uuid4().hex[:8]}")
    new = workspace / "new"
    try:
        new.mkdir(parents=True)
        with _locked(workspace):
            yield new
            _flush(new)
            _check_target(folder, overwrite)  # it may have been filled meanwhile
            if folder.exists():
                _carry_over(folder, new)
                if _exchange(new, folder):
                    return
                folder.rename(workspace / "old")
            new.rename(folder)
    finally:
        _clear(workspace, folder)
