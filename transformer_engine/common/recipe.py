"""Recipes: how the operands of a layer's products are quantized."""

from __future__ import annotations

import enum
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

from transformer_engine.common.arguments import check_bool, env_flag, refuse

__all__ = ["Format", "MXFP8BlockScaling", "NVFP4BlockScaling", "Recipe"]


class _Ranges(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(enum.Enum):
    """Element formats. HYBRID is E4M3 in the forward pass and E5M2 for gradients."""

    E2M1 = _Ranges(6, 6)
    E4M3 = _Ranges(448, 448)
    E5M2 = _Ranges(57344, 57344)
    HYBRID = _Ranges(448, 57344)


def _check_format(name: str, value: object, *allowed: Format) -> None:
    if value not in allowed:
        expected = " or ".join(str(choice) for choice in allowed)
        raise ValueError(f"{name} is {value}; expected {expected}")


@dataclass
class Recipe:
    """The base of all recipes."""

    _: KW_ONLY
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def __post_init__(self) -> None:
        self.validate()

    def validate(self) -> None:
        """Raises if a field is wrong. Autocast asks again, since fields can be assigned."""
        refuse(
            type(self).__name__,
            fp8_dpa=(self.fp8_dpa, False),
            fp8_mha=(self.fp8_mha, False),
            backward_override=(self.backward_override, None),
        )

    def mxfp8(self) -> bool:
        return isinstance(self, MXFP8BlockScaling)

    def nvfp4(self) -> bool:
        return isinstance(self, NVFP4BlockScaling)

    def delayed(self) -> bool:
        return False

    def float8_current_scaling(self) -> bool:
        return False

    def float8_block_scaling(self) -> bool:
        return False


@dataclass
class MXFP8BlockScaling(Recipe):
    """FP8 elements with one power-of-two scale per 32 along the summed axis."""

    margin: int = 0
    fp8_format: Format = Format.E4M3
    _: KW_ONLY
    enable_2d_quantization: bool = False  # one scale per 32x32 tile of the weights

    def validate(self) -> None:
        super().validate()
        refuse("MXFP8BlockScaling", margin=(self.margin, 0))
        _check_format("fp8_format", self.fp8_format, Format.E4M3, Format.HYBRID)
        check_bool("enable_2d_quantization", self.enable_2d_quantization)


@dataclass
class NVFP4BlockScaling(Recipe):
    """E2M1 elements with one E4M3 scale per 16 and one FP32 scale per tensor.

    Weights are scaled in 16x16 tiles, gradients round stochastically, and both operands of the
    weight gradient pass through a random Hadamard transform. Each of the three can be disabled.
    """

    disable_rht: bool = field(default_factory=lambda: env_flag("NVTE_NVFP4_DISABLE_RHT"))
    disable_stochastic_rounding: bool = field(
        default_factory=lambda: env_flag("NVTE_NVFP4_DISABLE_STOCHASTIC_ROUNDING")
    )
    disable_2d_quantization: bool = field(
        default_factory=lambda: env_flag("NVTE_NVFP4_DISABLE_2D_QUANTIZATION")
    )
    _: KW_ONLY
    row_scaled_activation: bool = False
    nvfp4_4over6: str = "none"
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3  # of the block scales

    def validate(self) -> None:
        super().validate()
        refuse(
            "NVFP4BlockScaling",
            row_scaled_activation=(self.row_scaled_activation, False),
            nvfp4_4over6=(self.nvfp4_4over6, "none"),
        )
        check_bool("disable_rht", self.disable_rht)
        check_bool("disable_stochastic_rounding", self.disable_stochastic_rounding)
        check_bool("disable_2d_quantization", self.disable_2d_quantization)
        _check_format("fp4_format", self.fp4_format, Format.E2M1)
        _check_format("fp8_format", self.fp8_format, Format.E4M3)
