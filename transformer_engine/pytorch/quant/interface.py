"""What every back end takes and gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from transformer_engine.common.activations import Activation
from transformer_engine.common.spec import (
    CastSpec,
    amax_shape,
    copy_shapes,
    has_float_scales,
    stored_extents,
)

HIGH_PRECISION_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Operand(NamedTuple):
    """One copy of a quantized [rows, cols] matrix.

    Its lines are the rows, or the columns if `columnwise`. Blocks run along lines, and a GEMM
    sums along them.
    """

    data: Tensor
    scale: Tensor
    amax: Tensor | None
    spec: CastSpec
    columnwise: bool
    rows: int
    cols: int

    @property
    def lines(self) -> int:
        return self.cols if self.columnwise else self.rows

    @property
    def length(self) -> int:
        return self.rows if self.columnwise else self.cols

    def tensors(self) -> list[Tensor]:
        return [self.data, self.scale] + ([] if self.amax is None else [self.amax])

    def without_options(self) -> Operand:
        """The same tensors, as the core's fields describe them. See CastSpec.has_options."""
        return self._replace(spec=self.spec.with_options())

    def with_options_of(self, spec: CastSpec) -> Operand:
        """The same values as a copy that chose its scales as `spec` does. Only the amax moves."""
        data, scale, amax, own, *form = self
        if amax is not None and own.headroom != spec.headroom:
            if own.headroom:
                amax = amax * (spec.nvfp4_range / own.nvfp4_range)
            else:  # only this way round is the ratio exact
                amax = amax / torch.full_like(amax, own.nvfp4_range / spec.nvfp4_range)
        own = own.with_options(spec.four_over_six, spec.headroom, own.row_scaled, spec.searched)
        return Operand(data, scale, amax, own, *form)  # type: ignore[arg-type]


class Quantized(NamedTuple):
    """The copies that a cast was asked for."""

    row: Operand | None
    col: Operand | None

    @property
    def spec(self) -> CastSpec:
        first = self.col if self.row is None else self.row
        assert first is not None
        return first.spec

    def tensors(self) -> list[Tensor]:
        return [tensor for copy in self if copy is not None for tensor in copy.tensors()]

    def shared_amaxes(self) -> list[Tensor]:
        """NVFP4's amaxes that all runs of rows of a matrix have in common."""
        copies = [self.col] if self.spec.row_scaled else self
        return [copy.amax for copy in copies if copy is not None and copy.amax is not None]


class Norm(NamedTuple):
    """(x - mean) * rstd * gamma + beta along each row, in FP32. RMSNorm has no mean."""

    mean: Tensor | None
    rstd: Tensor
    gamma: Tensor
    beta: Tensor | None
    zero_centered: bool  # gamma + 1 takes the place of gamma


class Delayed(NamedTuple):
    """A cast multiplies by scales[index], and raises amaxes[index] to its input's amax."""

    scales: Tensor
    amaxes: Tensor
    index: int  # type: ignore[assignment]
    # In compiled code both tensors are a handle to the layer, and this says which of its scales
    # delayed/state.py resolves the handle to.
    source: str | None = None
    # Gives an index's `has_started`. None where every scale is to be used as it is.
    first_scales: Callable[[int], Tensor | None] | None = None

    def has_started(self) -> Tensor | None:
        """A bool on the device, or None if it is known to be true.

        Where it is false the entry has no scale yet, and a cast finds one as current scaling does.
        """
        return None if self.first_scales is None else self.first_scales(self.index)

    def at(self, index: int) -> Delayed:
        if index == self.index:
            return self
        return Delayed(self.scales, self.amaxes, index, self.source, self.first_scales)

    def next(self) -> Delayed:
        return self.at(self.index + 1)


class AmaxHistory(NamedTuple):
    """The delayed scales of several tensors. They change in place, since a graph may hold them."""

    scale: Tensor  # what each tensor's next cast multiplies by
    amax: Tensor  # each tensor's largest magnitude since the last update
    past: Tensor  # [tensors, steps]; step 0 is zero between updates, the others run from old to new

    @property
    def amax_history(self) -> Tensor:
        """`past` as Transformer Engine lays it out."""
        return self.past.T


class Fusion(NamedTuple):
    """What a cast does besides. What it computes is rounded to the input's type, then cast."""

    norm: Norm | None = None  # of the input, or:
    activation: Activation | None = None
    gradient: Tensor | None = None  # of the activation's output; its input's is then cast
    sums: Tensor | None = None  # receives the sum of each column
    delayed: Delayed | None = None
    skip: Tensor | None = None  # a bool; if it is true when the cast runs, nothing is written

    def output_width(self, width: int) -> int:
        if self.activation is None or self.gradient is not None:
            return width
        return self.activation.output_width(width)


NO_FUSION = Fusion()


# For a cast of one part of a matrix. share(maxima) raises FP32 magnitudes, in place, to those of
# the whole. See also Quantized.shared_amaxes.
Share = Callable[[list[Tensor]], None]


class Epilogue(NamedTuple):
    """out = alpha * a b^T + beta * out + bias, where the bias has out's dtype."""

    bias: Tensor | None = None
    alpha: float = 1.0
    beta: float = 0.0


class Backend(Protocol):
    """A module with these names."""

    NAME: str

    def why_not(self, device: torch.device) -> str | None:
        """The reason why it cannot serve the device, if any."""

    def path(self, device: torch.device, format: str, precision: str) -> tuple[str, str]:
        """How its GEMMs run there, and why."""

    def quantize(
        self,
        x: Tensor,
        spec: CastSpec,
        row: bool,
        col: bool,
        seed: Tensor | None,
        fusion: Fusion = ...,
    ) -> Quantized: ...

    def quantize_into(
        self, x: Tensor, copies: Quantized, seed: Tensor | None, fusion: Fusion = ...
    ) -> None: ...

    def quantize_part(
        self,
        x: Tensor,
        spec: CastSpec,
        row: bool,
        col: bool,
        seed: Tensor | None,
        fusion: Fusion,
        share: Share,
    ) -> Quantized: ...

    def norm_statistics(self, x: Tensor, gamma: Tensor, eps: float, centred: bool) -> list[Tensor]:
        """Returns rstd and, for LayerNorm (`centred`), the mean."""

    def norm_backward(self, dy: Tensor, x: Tensor, norm: Norm) -> list[Tensor]:
        """dx, dgamma and, if the norm has a beta, dbeta."""

    def update_scales(
        self, histories: Sequence[AmaxHistory], most_recent: bool, target: float
    ) -> None:
        """Moves each amax that is not zero into its history, and sets scale = target / amax."""

    def dequantize(self, operand: Operand, dtype: torch.dtype) -> Tensor: ...

    def gemm(self, a: Operand, b: Operand, out: Tensor, precision: str, epilogue: Epilogue) -> None:
        """Multiplies a's lines by b's into `out`, which is [a.lines, b.lines]."""


class Storage(NamedTuple):
    """What to allocate for a copy."""

    data_shape: tuple[int, int]
    scale_shape: tuple[int, ...]
    scale_dtype: torch.dtype
    amax_shape: tuple[int] | None


def storage_of(spec: CastSpec, rows: int, cols: int, columnwise: bool) -> Storage:
    data_shape, scale_shape = copy_shapes(spec, rows, cols, columnwise)
    scale_dtype = torch.float32 if has_float_scales(spec) else torch.uint8
    return Storage(data_shape, scale_shape, scale_dtype, amax_shape(spec, rows, cols, columnwise))


def empty_operand(
    spec: CastSpec, rows: int, cols: int, columnwise: bool, device: torch.device
) -> Operand:
    data_shape, scale_shape, scale_dtype, amaxes = storage_of(spec, rows, cols, columnwise)
    data = torch.empty(*data_shape, dtype=torch.uint8, device=device)
    scale = torch.empty(*scale_shape, dtype=scale_dtype, device=device)
    amax = None if amaxes is None else torch.empty(*amaxes, dtype=torch.float32, device=device)
    if spec.rotated:
        rows, cols = stored_extents(spec, rows, cols, columnwise)
    return Operand(data, scale, amax, spec, columnwise, rows, cols)


def empty_copies(
    spec: CastSpec, rows: int, cols: int, row: bool, col: bool, device: torch.device
) -> Quantized:
    return Quantized(
        empty_operand(spec, rows, cols, False, device) if row else None,
        empty_operand(spec, rows, cols, True, device) if col else None,
    )


def empty_norm_gradients(x: Tensor, norm: Norm) -> list[Tensor]:
    return [like.new_empty(like.shape) for like in (x, norm.gamma, norm.beta) if like is not None]


def draw_seed(device: torch.device, shape: tuple[int, ...] = (1,)) -> Tensor:
    """A seed for stochastic rounding, from the device's default generator.

    It therefore follows torch.manual_seed, and is drawn anew at each replay of a CUDA graph.
    Ranks that were seeded alike still get different ones.
    """
    distributed = torch.distributed
    is_set_up = distributed.is_available() and distributed.is_initialized()
    rank = distributed.get_rank() if is_set_up else 0
    return torch.randint(-rank, 2**63 - 1 - rank, shape, dtype=torch.int64, device=device)


def partner_seed(seed: Tensor) -> Tensor:
    """The seed of a rotated GEMM's other operand: it rotates alike, but rounds differently."""
    return seed ^ (1 << 31)


def check_operand(operand: Operand) -> None:
    """Raises unless the tensors are what the description says. Native code trusts them."""
    side = "columnwise" if operand.columnwise else "rowwise"
    storage = storage_of(operand.spec, operand.rows, operand.cols, operand.columnwise)
    expected: list[tuple[str, Tensor | None, tuple[int, ...], torch.dtype]] = [
        (f"{side}_data", operand.data, storage.data_shape, torch.uint8),
        (f"{side}_scale_inv", operand.scale, storage.scale_shape, storage.scale_dtype),
    ]
    if storage.amax_shape is not None:
        expected.append((f"amax_{side}", operand.amax, storage.amax_shape, torch.float32))
    for name, tensor, shape, dtype in expected:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {tensor!r}")
        if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_contiguous():
            raise ValueError(
                f"{name} is {tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()}; "
                f"expected contiguous {dtype} {list(shape)}"
            )
        if tensor.device != operand.data.device:
            raise ValueError(f"{name} is on {tensor.device} but its data on {operand.data.device}")
