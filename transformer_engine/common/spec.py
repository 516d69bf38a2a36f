"""What a cast produces: format, options and storage."""

from __future__ import annotations

from typing import NamedTuple

from transformer_engine.common.arguments import check_bool, check_choice

# (block length, scale format) -> (name, element formats, layouts)
_FORMATS = {
    (32, "e8m0"): ("mxfp8", ("e4m3", "e5m2"), ("plain", "gemm", "folded")),
    (16, "e4m3"): ("nvfp4", ("e2m1",), ("plain", "gemm")),
    (0, "fp32"): ("fp8", ("e4m3", "e5m2"), ("plain", "gemm")),
    (128, "fp32"): ("fp8_block", ("e4m3", "e5m2"), ("plain", "gemm")),
}
GEMM_PADDING = 32
SCALE_TILE = (128, 4)
MAX_EXTENT = 2**31 - 256
MAX_ELEMENTS = 2**40
LARGEST = {"e4m3": 448.0, "e5m2": 57344.0, "e2m1": 6.0}
LARGEST_EXPONENT = {"e4m3": 8, "e5m2": 15}
NVFP4_RANGE = LARGEST["e4m3"] * LARGEST["e2m1"]
LARGEST_SCALE_CODE = 0x7E  # of E4M3
HEADROOM_SCALE = 256  # four-over-six raises a scale by half, which E4M3 must still hold
FOUR_OVER_SIX = ("", "MAE", "MSE")  # in the order of NVTEFourOverSix
ROTATION = 128  # values in a run of a rotated cast
# The scale codes that a search tries, from the first that takes a block's amax below 7.
SEARCH_OFFSETS = (0, 1, 2, 5, 6)
SEARCH_GAIN = 1 + 2**-7  # makes up for how much the search shrinks values
# How the folded layout chooses a line's scale; cast/folded.h gives the reasons.
FOLDED_RANGE, ANCHOR_QUANTILE, ANCHOR_GAP, STRAY_QUANTILE = 10, 4, 8, 64
HADAMARD_SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)


class CastSpec(NamedTuple):
    """One way to quantize a matrix. The layouts are those of the C API's NVTELayout."""

    element: str
    block: int  # 0 for one scale per tensor
    scale: str
    layout: str = "plain"
    square: bool = False  # one scale per block x block tile
    hadamard: bool = False  # NVFP4: transform the column copy
    stochastic: bool = False  # NVFP4
    floor: bool = False  # MXFP8: the OCP scale rule
    keep_nonfinite: bool = False  # NaN and infinity reach the output of each GEMM that reads it
    power_of_two: bool = False  # FP32 scales are rounded down to one
    # A floor on the amax behind FP32 scales. torch.compile would make 0.0, unlike 0, a symbol.
    epsilon: float = 0
    # NVFP4's options:
    four_over_six: str = ""  # the error by which a block's amax goes to 4 instead of 6, if any
    headroom: bool = False  # the amax gets the block scale HEADROOM_SCALE instead of 448
    row_scaled: bool = False  # an amax for each line
    searched: bool = False  # each block takes the best of five scales
    # A random rotation along each line, and MS-EDEN rounding, whose scales are stochastic. The
    # copies are those of the rotated matrix; see `stored_extents` and common/cast/nvfp4_rotation.h.
    rotated: bool = False

    @property
    def format(self) -> str:
        """The format's name. Raises if there is no such format."""
        pair = (self.block, self.scale)
        if pair not in _FORMATS:
            raise ValueError(
                f"no format has block length {self.block} with scale format {self.scale!r}; "
                "MXFP8 is (32, 'e8m0') and NVFP4 is (16, 'e4m3'), and FP8 is (0 or 128, 'fp32')"
            )
        return _FORMATS[pair][0]

    def with_layout(self, layout: str) -> CastSpec:
        # torch.compile cannot trace `_replace`, or a slice, before PyTorch 2.9.
        element, block, scale, _, *options = self
        return CastSpec(element, block, scale, layout, *options)  # type: ignore[arg-type]

    @property
    def has_options(self) -> bool:
        """Whether it has one of NVFP4's options, which only the core's *_nvfp4 functions take."""
        chooses_scales = self.searched or self.rotated or self.four_over_six != ""
        return self.row_scaled or self.headroom or chooses_scales

    def with_options(
        self,
        four_over_six: str = "",
        headroom: bool = False,
        row_scaled: bool = False,
        searched: bool = False,
        rotated: bool = False,
    ) -> CastSpec:
        *others, _, _, _, _, _ = self
        return CastSpec(*others, four_over_six, headroom, row_scaled, searched, rotated)  # type: ignore[arg-type, call-arg]

    @property
    def nvfp4_range(self) -> float:
        """The product of element and block scale that stands for the amax."""
        return HEADROOM_SCALE * LARGEST["e2m1"] if self.headroom else NVFP4_RANGE

    @property
    def encoding_range(self) -> float:
        """What a cast takes the amax to."""
        return self.nvfp4_range * (SEARCH_GAIN if self.searched else 1)

    @property
    def range_mantissa(self) -> int:
        """The mantissa bits of `nvfp4_range` in FP32."""
        return 0x400000 if self.headroom else 0x280000

    def validate(self) -> None:
        name = self.format
        _, elements, layouts = _FORMATS[self.block, self.scale]
        check_choice(f"the element format of {name}", self.element, elements)
        check_choice(f"the layout of {name}", self.layout, layouts)
        if name != "nvfp4" and (self.hadamard or self.stochastic):
            raise ValueError(f"hadamard and stochastic apply to nvfp4, not to {name}")
        if self.floor and (name != "mxfp8" or self.layout == "folded"):
            raise ValueError("floor applies only to mxfp8 in the plain or gemm layout")
        if self.square and name == "fp8":
            raise ValueError("square does not apply to one scale per tensor")
        if self.scale != "fp32" and (self.power_of_two or self.epsilon):
            raise ValueError(f"power_of_two and epsilon apply to FP32 scales, not to {name}")
        check_choice("four_over_six", self.four_over_six, FOUR_OVER_SIX)
        if self.has_options:
            self._validate_options()

    def _validate_options(self) -> None:
        options = "4over6, the scale search and row scaling"
        if self.format != "nvfp4":
            raise ValueError(f"{options} apply to nvfp4, not to {self.format}")
        if self.rotated:
            has_others = self._replace(rotated=False).has_options or self.square or self.hadamard
            if has_others or not self.stochastic:
                raise ValueError("a rotated cast must be stochastic, and takes no other option")
        elif self.stochastic:
            raise ValueError(f"{options} do not go with stochastic rounding")
        if self.row_scaled and self.square:
            raise ValueError("row scaling does not go with 2D quantization, whose tiles span rows")
        if self.searched and (self.square or self.four_over_six):
            raise ValueError("the scale search does not go with 2D quantization or 4over6")


MXFP8_E4M3 = CastSpec("e4m3", 32, "e8m0")
MXFP8_E5M2 = CastSpec("e5m2", 32, "e8m0")
NVFP4 = CastSpec("e2m1", 16, "e4m3")
NVFP4_ROTATED = NVFP4._replace(stochastic=True, rotated=True)
FP8 = CastSpec("e4m3", 0, "fp32")
FP8_BLOCK = CastSpec("e4m3", 128, "fp32", power_of_two=True)


def with_quantizer_options(
    spec: CastSpec, row_scaled: bool, searched: bool, use_4over6: bool, e4m3_max: int, error: str
) -> CastSpec:
    """Checks the NVFP4 arguments of either front end's quantizer, and adds them to `spec`."""
    check_bool("row_scaled_nvfp4", row_scaled)
    check_bool("nvfp4_scale_search", searched)
    check_bool("nvfp4_use_4over6", use_4over6)
    check_choice("nvfp4_e4m3_max", e4m3_max, (448, HEADROOM_SCALE, 0))
    check_choice("nvfp4_4over6_err_mode", error, FOUR_OVER_SIX[1:])
    if e4m3_max == HEADROOM_SCALE and not (use_4over6 or searched):
        raise ValueError(
            f"nvfp4_e4m3_max={HEADROOM_SCALE} needs nvfp4_use_4over6 or nvfp4_scale_search"
        )
    headroom = e4m3_max == HEADROOM_SCALE
    spec = spec.with_options(error if use_4over6 else "", headroom, row_scaled, searched)
    spec.validate()
    return spec


def ceil_div(n: int, d: int) -> int:
    return (n + d - 1) // d


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


def check_extents(rows: int, cols: int) -> None:
    if rows > MAX_EXTENT or cols > MAX_EXTENT or rows * cols > MAX_ELEMENTS:
        raise ValueError(
            f"cannot quantize a [{rows}, {cols}] matrix: each extent is limited to {MAX_EXTENT} "
            "and their product to 2^40"
        )


def stored_extents(spec: CastSpec, rows: int, cols: int, columnwise: bool) -> tuple[int, int]:
    """The rows and columns of a matrix's copy. A rotation fills each line's last run."""
    if not spec.rotated:
        return rows, cols
    return (round_up(rows, ROTATION), cols) if columnwise else (rows, round_up(cols, ROTATION))


def has_maxima(spec: CastSpec) -> bool:
    """Whether a cast depends on the amax of the whole matrix."""
    return spec.format in ("fp8", "nvfp4")


def amax_shape(spec: CastSpec, rows: int, cols: int, columnwise: bool) -> tuple[int] | None:
    """The shape of a copy's amax, or None if the format stores none."""
    if spec.format != "nvfp4":
        return None
    return ((cols if columnwise else rows) if spec.row_scaled else 1,)


def has_float_scales(spec: CastSpec) -> bool:
    return spec.scale == "fp32"


def has_swizzled_scales(spec: CastSpec) -> bool:
    return spec.layout != "plain" and spec.scale != "fp32"


def is_stored_across(spec: CastSpec, columnwise: bool) -> bool:
    """Whether the copy keeps the matrix's orientation although its blocks run down columns."""
    return columnwise and spec.layout == "plain" and spec.format == "mxfp8"


def _scale_shape(spec: CastSpec, lines: int, length: int) -> tuple[int, ...]:
    if spec.format == "fp8":
        return (1,)
    blocks = ceil_div(length, spec.block)
    if spec.format != "fp8_block":
        return round_up(lines, SCALE_TILE[0]), round_up(blocks, SCALE_TILE[1])
    if spec.square:
        return ceil_div(lines, spec.block), round_up(blocks, 4)
    return blocks, round_up(lines, 4)


def copy_shapes(
    spec: CastSpec, rows: int, cols: int, columnwise: bool
) -> tuple[tuple[int, int], tuple[int, ...]]:
    """The shapes of a copy's data (bytes) and scales (bytes, or floats if FP32).

    This repeats nvte_get_copy_sizes so that it also works on a compiler's symbolic sizes.
    """
    rows, cols = stored_extents(spec, rows, cols, columnwise)
    lines, length = (cols, rows) if columnwise else (rows, cols)
    scales = _scale_shape(spec, lines, length)
    if is_stored_across(spec, columnwise):
        return (rows, cols), (scales[1], scales[0])

    if spec.layout != "plain":
        lines, length = round_up(lines, GEMM_PADDING), round_up(length, GEMM_PADDING)
    elif columnwise and spec.hadamard:
        length = round_up(length, spec.block)  # the transform fills a short last group
    return (lines, ceil_div(length, 2) if spec.element == "e2m1" else length), scales
