"""Recipes: how the operands of a layer's products are quantized."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar, NamedTuple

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


_Check = Callable[[str, object], None]


def _only(default: object) -> _Check:
    return lambda name, value: refuse("a recipe", **{name: (value, default)})


def _one_of(*formats: Format) -> _Check:
    def check(name: str, value: object) -> None:
        if value not in formats:
            raise ValueError(f"{name} is {value}; expected {' or '.join(map(str, formats))}")

    return check


@dataclass
class Recipe:
    """The base of all recipes. A field is checked whenever it is set."""

    _: KW_ONLY
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    _CHECKS: ClassVar[dict[str, _Check]] = {
        "fp8_dpa": _only(False),
        "fp8_mha": _only(False),
        "backward_override": _only(None),
    }

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._CHECKS:
            self._CHECKS[name](name, value)
        super().__setattr__(name, value)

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

    _CHECKS = Recipe._CHECKS | {
        "margin": _only(0),
        "fp8_format": _one_of(Format.E4M3, Format.HYBRID),
        "enable_2d_quantization": check_bool,
    }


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

    _CHECKS = Recipe._CHECKS | {
        "disable_rht": check_bool,
        "disable_stochastic_rounding": check_bool,
        "disable_2d_quantization": check_bool,
        "row_scaled_activation": _only(False),
        "nvfp4_4over6": _only("none"),
        "fp4_format": _one_of(Format.E2M1),
        "fp8_format": _one_of(Format.E4M3),
    }
