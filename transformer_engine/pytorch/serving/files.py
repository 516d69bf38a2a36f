"""A checkpoint's safetensors files: one, or shards with an index."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from transformer_engine.common.arguments import first_of

CONFIG, MODELOPT_CONFIG = "config.json", "hf_quant_config.json"
SINGLE, INDEX, SHARDS = "model.safetensors", "model.safetensors.index.json", "model-*.safetensors"

# What the layouts have no place for goes into each file's header, under this key and version.
_NOTES, _NOTES_VERSION = "transformer_engine", 1
_MAX_HEADER = 100_000_000  # safetensors' own limit


class Note(NamedTuple):
    """What makes a loaded weight the exported one in every respect."""

    amax: float | None  # NVFP4's, which the global scale gives back only to within a rounding
    square: bool  # whether its blocks are tiles


class Entry(NamedTuple):
    """Tensors that stay in one file, with the notes on the weights among them."""

    tensors: dict[str, Tensor]
    notes: dict[str, Note]


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file} must hold a JSON object, not a {type(content).__name__}")
    return content


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _save(entry: Entry, file: Path) -> None:
    from safetensors.torch import save_file

    weights = {key: note._asdict() for key, note in entry.notes.items()}
    notes = json.dumps({"version": _NOTES_VERSION, "weights": weights})
    save_file(entry.tensors, file, {"format": "pt", _NOTES: notes})
    # safetensors makes a file that only its owner can read; a server may run as someone else.
    file.chmod(file.parent.stat().st_mode & 0o666)


def write_tensors(folder: Path, entries: Iterable[Entry], max_shard_bytes: int) -> None:
    """Holds one shard in memory at a time. An entry above the limit gets a shard to itself."""
    shards: list[list[str]] = []
    shard, size, total = Entry({}, {}), 0, 0

    def flush() -> None:
        _save(shard, folder / str(len(shards)))
        shards.append(list(shard.tensors))

    for tensors, notes in entries:
        added = sum(tensor.nbytes for tensor in tensors.values())
        if shard.tensors and size + added > max_shard_bytes:
            flush()
            shard, size = Entry({}, {}), 0
        shard.tensors.update(tensors)
        shard.notes.update(notes)
        size, total = size + added, total + added
    flush()

    count, places = len(shards), {}
    for number, keys in enumerate(shards):
        name = SINGLE if count == 1 else SHARDS.replace("*", f"{number + 1:05}-of-{count:05}")
        (folder / str(number)).rename(folder / name)
        places.update(dict.fromkeys(keys, name))
    if count > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def _damage(file: Path) -> str | None:
    """What is missing from a file that safetensors refuses, which does not say where."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        start = stream.read(8)
        if start == b"version ":
            return "it is a Git LFS pointer; run `git lfs pull`"
        length = int.from_bytes(start, "little")
        if length > _MAX_HEADER:
            return None
        if size < 8 + length:
            return f"it ends after {size} bytes, inside its header"
        header = stream.read(length)
    with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError):
        spans = {k: v["data_offsets"] for k, v in json.loads(header).items() if k != "__metadata__"}
        cut = sorted((span, key) for key, span in spans.items() if 8 + length + span[1] > size)
        if cut:
            lost, whole = first_of([key for _, key in cut]), 8 + length + cut[-1][0][1]
            return f"it is truncated at tensor {lost}: it has {size} bytes of {whole}"
    return None


def _notes_in(header: dict[str, str] | None, file: Path) -> dict[str, Note]:
    if _NOTES not in (header := header or {}):
        return {}
    try:
        notes = json.loads(header[_NOTES])
        if notes["version"] == _NOTES_VERSION:
            return {
                key: Note(note["amax"] and float(note["amax"]), bool(note["square"]))
                for key, note in notes["weights"].items()
            }
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError(f"the {_NOTES} entry in the header of {file} is damaged") from error
    raise ValueError(
        f"{file} has format version {notes['version']}, but this release reads version "
        f"{_NOTES_VERSION}; upgrade transformer_engine"
    )


class Reader:
    """Opens all of a checkpoint's files, and reads a tensor when it is asked for."""

    def __init__(self, folder: Path, closing: contextlib.ExitStack) -> None:
        self.folder, self._closing = folder, closing
        self.notes: dict[str, Note] = {}
        self._files: dict[str, Any] = {}  # by tensor
        if (folder / SINGLE).exists():
            opened = self._open(folder / SINGLE, "")
            self._files = dict.fromkeys(opened.keys(), opened)
        elif (folder / INDEX).exists():
            self._open_shards(folder / INDEX)
        else:
            raise FileNotFoundError(f"{folder} has neither {SINGLE} nor {INDEX}")
        self.unread = set(self._files)

    def _open(self, file: Path, role: str) -> Any:
        from safetensors import SafetensorError, safe_open

        if not file.is_file():
            raise FileNotFoundError(f"there is no file {file}{role}")
        try:
            opened = self._closing.enter_context(safe_open(file, "pt"))
        except SafetensorError as error:
            raise ValueError(f"cannot read {file}{role}: {_damage(file) or error}") from None
        self.notes.update(_notes_in(opened.metadata(), file))
        return opened

    def _open_shards(self, index: Path) -> None:
        places = read_json(index).get("weight_map")
        if not isinstance(places, dict):
            raise ValueError(f"{index} has no weight_map from tensors to files")
        shards: dict[str, list[str]] = {}
        for key, name in places.items():
            if not isinstance(name, str) or Path(name).parent != Path():
                raise ValueError(f"{index} puts tensor {key} in {name!r}, which is not beside it")
            shards.setdefault(name, []).append(key)
        for name, keys in shards.items():
            role = f", the shard of tensor {first_of(keys)}"
            opened = self._open(self.folder / name, role)
            if absent := set(keys) - set(opened.keys()):
                raise ValueError(f"{index} puts tensor {min(absent)} in {name}, which lacks it")
            if unlisted := set(opened.keys()) - set(places):
                raise ValueError(f"{index} omits tensor {min(unlisted)}, which {name} holds")
            self._files.update(dict.fromkeys(keys, opened))

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def read(self, key: str) -> Tensor:
        """It may be mapped from the file, so whoever keeps it makes a copy."""
        if key not in self:
            raise ValueError(f"tensor {key} is missing from {self.folder}")
        self.unread.discard(key)
        tensor: Tensor = self._files[key].get_tensor(key)
        return tensor

    def fault(self, key: str, problem: str) -> ValueError:
        return ValueError(f"tensor {key} in {self.folder} {problem}")
