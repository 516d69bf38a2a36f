"""A checkpoint as its model sees it: under the model's names, with experts stacked."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from transformer_engine.common.arguments import first_of
from transformer_engine.pytorch.serving import names
from transformer_engine.pytorch.serving.files import Note, Reader
from transformer_engine.pytorch.serving.huggingface import is_pretrained
from transformer_engine.pytorch.serving.layouts import Keys, Layout
from transformer_engine.pytorch.serving.names import Link


def _quantized_weights(reader: Reader, layout: Layout) -> dict[str, Keys]:
    """Finds the quantized weights, by their high-precision keys. Some tensors may be missing."""
    weights = {}
    for key in reader:
        for suffix in filter(None, layout.nvfp4_suffixes[:3]):
            weight = key.removesuffix(suffix)
            if weight != key and weight.endswith(".weight"):
                keys = layout.keys(weight, "nvfp4")
                weights[weight] = keys if keys.codes in reader else layout.keys(weight, "mxfp8")
    return weights


class Renamed:
    """Reads like a `Reader`. `held` has the keys of the model's tensors."""

    def __init__(
        self, reader: Reader, layout: Layout, model: Module, held: Collection[str]
    ) -> None:
        self._reader, self._layout = reader, layout
        self._read: dict[str, Callable[[], Tensor]] = {}
        self._stored: dict[str, list[str]] = {}  # for messages
        self.notes: dict[str, Note] = {}
        self.rules: list[Any] | None = None  # those of transformers that the names needed

        # Version 1 of our header stands for the names of the model's state dict.
        if reader.version == 1 or not is_pretrained(model):
            for link in names.same_names(reader):
                self._add_plain(link)
            for link in names.same_names(reader.notes):
                self.notes[link.held[0]] = reader.notes[link.stored[0]]
            return

        weights = _quantized_weights(reader, layout)
        companions = {key for keys in weights.values() for key in keys}
        stored = {key: reader.meta(key) for key in reader if key not in companions}
        stored |= {weight: reader.meta(keys.codes) for weight, keys in weights.items()}
        links, self.rules = names.links_for_reading(model, held, stored)
        for link in links:
            if weights.keys().isdisjoint(link.stored):
                self._add_plain(link)
            else:
                self._add_quantized(link, weights)

    def _add(self, key: str, stored: list[str], read: Callable[[], Tensor]) -> None:
        if key in self._read:
            raise self._reader.fault(stored[0], f"and {self._stored[key][0]} both stand for {key}")
        self._read[key], self._stored[key] = read, stored

    def _converted(self, link: Link, stored: list[str], result: str) -> Tensor:
        """`stored` has the tensor to read for each of the link's: itself, its codes or scales."""
        tensors = [self._reader.read(key) for key in stored]
        if link.convert is None:
            return tensors[0]
        return link.convert(dict(zip(link.stored, tensors, strict=True)))[result]

    def _common_scale(self, stored: list[str]) -> Tensor:
        first, *others = map(self._reader.read, stored)
        for key, other in zip(stored[1:], others, strict=True):
            if not torch.equal(first, other):
                raise self._reader.fault(key, f"differs from {stored[0]}, which it is joined to")
        return first

    def _add_plain(self, link: Link) -> None:
        for key in link.held:
            self._add(key, link.stored, functools.partial(self._converted, link, link.stored, key))

    def _check_convertible(self, link: Link, weights: dict[str, Keys]) -> None:
        if link.convert is None:
            return
        if weights.keys() >= set(link.stored):
            rows = {key: len(self._reader.meta(weights[key].codes)) for key in link.stored}
            if names.moves_whole_rows(link.convert, rows):
                return
        raise NotImplementedError(
            f"{first_of(link.stored)} in {self._reader.folder} is quantized, but transformers "
            f"makes it a part of {link.held[0]}, which te.load cannot hold in that form"
        )

    def _add_quantized(self, link: Link, weights: dict[str, Keys]) -> None:
        self._check_convertible(link, weights)
        first = link.stored[0]
        format = "mxfp8" if weights[first].codes == first else "nvfp4"
        for weight in link.held:
            if first in self._reader.notes:
                self.notes[weight] = self._reader.notes[first]
            for role, key in self._layout.keys(weight, format)._asdict().items():
                stored = [getattr(weights[source], role) for source in link.stored]
                if not any(source in self._reader for source in stored):
                    continue
                if role in ("codes", "scales"):
                    self._add(key, stored, functools.partial(self._converted, link, stored, weight))
                else:
                    self._add(key, stored, functools.partial(self._common_scale, stored))

    def __contains__(self, key: str) -> bool:
        return key in self._read

    def read(self, key: str) -> Tensor:
        if key not in self:
            raise ValueError(f"tensor {key} is missing from {self._reader.folder}")
        return self._read[key]()

    def fault(self, key: str, problem: str) -> ValueError:
        return self._reader.fault(first_of(self._stored.get(key, [key])), problem)
