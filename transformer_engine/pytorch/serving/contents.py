"""The tensors that an export writes, under the checkpoint's names."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import Embedding, Module, Parameter

from transformer_engine.common.arguments import first_of
from transformer_engine.common.spec import CastSpec
from transformer_engine.pytorch import quant
from transformer_engine.pytorch.models.weight_gemms import WeightGemm, plain_values
from transformer_engine.pytorch.module.shared_scales import amax_of, peer_weights
from transformer_engine.pytorch.quant.casts import quantize_with_amax
from transformer_engine.pytorch.serving import configs, huggingface, names
from transformer_engine.pytorch.serving.files import Entry, Note
from transformer_engine.pytorch.serving.layouts import FORMATS, Layout, check_range, to_stored
from transformer_engine.pytorch.serving.names import Link, Tensors
from transformer_engine.pytorch.serving.slots import Slot, plain_slots, weight_keys
from transformer_engine.pytorch.tensor import QuantizedTensor


def _row_copy(
    weight: Tensor, spec: CastSpec, dtype: torch.dtype, amax: float | None
) -> quant.Operand:
    """Returns the rowwise copy of a weight, as the forward pass quantizes it."""
    if isinstance(weight, QuantizedTensor):
        row = weight.copies().row
        if row is not None and (row.amax is None or float(row.amax) == amax):
            return row
    values = plain_values(weight, dtype)
    if amax is None:
        row = quant.quantize(values, spec, True, False).row
    else:
        shared = values.new_tensor([amax], dtype=torch.float32)
        row = quantize_with_amax(values, spec, False, shared).row
    assert row is not None
    return row


def _plain_tensor(slot: Slot, dtype: torch.dtype | None) -> Tensor:
    """Returns a CPU copy. `dtype` applies to parameters. Buffers may be infinite, as masks are."""
    is_parameter, values = isinstance(slot.tensor, Parameter), plain_values(slot.tensor)
    is_cast = dtype is not None and is_parameter and values.is_floating_point()
    stored = values.to("cpu", dtype if is_cast else values.dtype, copy=True).contiguous()
    if values.is_floating_point():
        checked = values.float() if values.element_size() == 1 else values
        if checked.isnan().any() or (is_parameter and checked.isinf().any()):
            raise ValueError(f"{slot.key} holds NaN or infinity")
        check_range(slot.key, values, stored)
    return stored


def _as_stored(link: Link, held: Tensors) -> Tensors:
    if link.convert is None:
        return {link.stored[0]: held[link.held[0]]}
    results = link.convert(held)
    # They may be views of one tensor, which safetensors refuses.
    return {key: results[key].clone(memory_format=torch.contiguous_format) for key in link.stored}


class Contents:
    """What becomes of each tensor of a model, of which `gemms` have quantized weights.

    `cast_from` has the dtype that each of those weights is quantized from.
    """

    def __init__(
        self,
        model: Module,
        gemms: list[WeightGemm],
        spec: CastSpec,
        cast_from: dict[str, torch.dtype],
    ) -> None:
        self._model, self._spec, self._cast_from = model, spec, cast_from
        tied = plain_slots(model, gemms)
        self._slots = {slot.key: slot for slots in tied for slot in slots}
        self._repeats = {slot.key for slots in tied for slot in slots[1:]}
        self._gemms = {key: gemm for gemm in gemms for key in weight_keys(gemm)}

        shapes = {key: tuple(slot.tensor.shape) for key, slot in self._slots.items()}
        for gemm in gemms:
            cols = gemm.matrix().shape[1]
            shapes |= {key: (rows, cols) for key, rows in weight_keys(gemm).items()}
        meta = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
        self._plain: list[Link] = []
        self._quantized: list[Link] = []
        for link in names.links_for_writing(model, meta):
            if self._gemms.keys().isdisjoint(link.held):
                self._plain.append(link)
            else:
                self._check_storable(link, {key: shapes[key][0] for key in link.held})
                self._quantized.append(link)

    def _check_storable(self, link: Link, rows: dict[str, int]) -> None:
        if unquantized := [key for key in link.held if key not in self._gemms]:
            raise ValueError(
                f"{', '.join(link.held)} are stored as one tensor, {link.stored[0]}, but "
                f"{first_of(unquantized)} is not quantized; name all or none of them in skip"
            )
        if link.convert is not None and not names.moves_whole_rows(link.convert, rows):
            raise NotImplementedError(
                f"transformers rearranges {link.held[0]} for its checkpoints in a way that splits "
                "its blocks; leave that layer out with `skip`"
            )

    def joined(self) -> list[list[str]]:
        """The sets of layers whose weights are stored as one, and so have one NVFP4 scale."""
        links = (link for link in self._quantized if len(link.held) > 1)
        return [[self._gemms[key].name for key in link.held] for link in links]

    def ignored(self) -> list[str]:
        """Lists unquantized layers by their checkpoint names (vLLM) and model names (HF)."""
        matrices = {
            key
            for key, slot in self._slots.items()
            if slot.tensor.dim() > 1
            and slot.tensor.is_floating_point()
            and not isinstance(slot.module, Embedding)
        }
        plain = [link for link in self._plain if matrices.intersection(link.held)]
        unquantized, quantized = (
            [key for link in links for key in (*link.stored, *link.held)]
            for links in (plain, self._quantized)
        )
        return configs.ignore_list(unquantized, quantized)

    def trained_amax(self, gemm: WeightGemm) -> float:
        """Returns the amax with which the forward pass quantizes a weight to NVFP4."""
        weight, peers = gemm.matrix(), getattr(gemm.layer, "_scale_peers", ())
        if isinstance(weight, QuantizedTensor):
            return float(amax_of([weight]))
        amax, dtype = amax_of([weight, *peer_weights(peers)]), self._cast_from[gemm.name]
        return float(amax if dtype == weight.dtype else amax.to(dtype))

    def _dequantized(self, gemm: WeightGemm) -> Tensor:
        amax = self.trained_amax(gemm) if self._spec.format == "nvfp4" else None
        row = _row_copy(gemm.matrix(), self._spec, self._cast_from[gemm.name], amax)
        return quant.dequantize(row, torch.float32)

    def plain_entries(
        self, dtype: torch.dtype | None, rounded: list[WeightGemm]
    ) -> Iterator[Entry]:
        """A tied tensor is stored once. Weights in `rounded` are quantized and dequantized."""
        by_weight = {(gemm.layer, gemm.matrix()): gemm for gemm in rounded}
        kept = huggingface.kept_in_fp32(self._model, dtype)
        for link in self._plain:
            if self._repeats.issuperset(link.held):
                continue
            wanted = dtype if kept.isdisjoint(link.held) else None
            held = {key: _plain_tensor(self._slots[key], wanted) for key in link.held}
            for key, tensor in held.items():
                if gemm := by_weight.get((self._slots[key].module, self._slots[key].tensor)):
                    tensor.copy_(self._dequantized(gemm))
            for key, tensor in _as_stored(link, held).items():
                yield Entry({key: tensor}, {})

    def quantized_entries(
        self, layout: Layout, amaxes: dict[str, float], inputs: dict[str, float]
    ) -> Iterator[Entry]:
        """`amaxes` and `inputs` hold NVFP4's amax of each GEMM's weight and input."""
        spec, format = self._spec, FORMATS[self._spec.format]
        by_name = {gemm.name: gemm for gemm in self._gemms.values()}

        @functools.lru_cache(maxsize=1)  # the parts of one weight come in turn
        def cast(name: str) -> tuple[Tensors, Tensors, Note]:
            """The bytes of the codes and of the scales, by part."""
            parts = weight_keys(by_name[name])
            row = _row_copy(by_name[name].matrix(), spec, self._cast_from[name], amaxes.get(name))
            codes, scales = (
                dict(zip(parts, t.view(torch.uint8).cpu().split([*parts.values()]), strict=True))
                for t in to_stored(name, row)
            )
            return codes, scales, Note(amaxes.get(name), row.spec.square)

        for link in self._quantized:
            codes, scales = {}, {}
            for key in link.held:
                name = self._gemms[key].name
                all_codes, all_scales, note = cast(name)
                codes[key], scales[key] = all_codes[key], all_scales[key]
            codes, scales = _as_stored(link, codes), _as_stored(link, scales)
            for key in link.stored:
                keys = layout.keys(key, spec.format)
                tensors = {
                    keys.codes: codes[key].view(format.code_dtype),
                    keys.scales: scales[key].view(format.scale_dtype),
                }
                if note.amax is not None:
                    tensors[keys.weight_global] = layout.global_scale(note.amax)
                if name in inputs:
                    tensors[keys.input_global] = layout.global_scale(inputs[name])
                yield Entry(tensors, {key: note})
