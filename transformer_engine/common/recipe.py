"""Recipes: how the operands of a layer's GEMMs are quantized."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, NamedTuple

from transformer_engine.common.arguments import (
    check_bool,
    check_callable,
    check_choice,
    check_count,
    env_flag,
    refuse,
)

__all__ = [
    "CustomRecipe",
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "QuantizerRole",
    "Recipe",
]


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


def _among(*choices: object) -> _Check:
    return lambda name, value: check_choice(name, value, choices)


def _count(lowest: int, highest: int) -> _Check:
    def check(name: str, value: object) -> None:
        if check_count(name, value, lowest) > highest:
            raise ValueError(f"{name} must be at most {highest}, not {value}")

    return check


def _check_amax_algorithm(name: str, value: object) -> None:
    if not callable(value):
        check_choice(name, value, ("max", "most_recent"))


def _check_each_gemm(name: str, value: Any) -> None:
    is_triple = isinstance(value, (tuple, list)) and len(value) == 3
    if not (is_triple and all(isinstance(flag, bool) for flag in value)):
        raise TypeError(f"{name} must be three bools (fprop, dgrad, wgrad), not {value!r}")


def _refuse_operand_settings(name: str, value: object) -> None:
    raise NotImplementedError(
        f"a recipe does not support assigning {name}; set its fields, such as disable_rht or "
        "use_power_2_scales, and te.set_matmul_precision instead"
    )


# What Transformer Engine derives from a recipe's fields, and lets programs assign.
_OPERAND_SETTINGS = [
    *(
        f"fp{n}_quant_{operand}"
        for n in (4, 8)
        for operand in ("fwd_inp", "fwd_weight", "bwd_grad")
    ),
    *(f"fp8_gemm_{gemm}" for gemm in ("fprop", "dgrad", "wgrad")),
]
_NVFP4_OPERANDS = ("none", "weights", "activations", "all")


def _ignored(default: object) -> Any:
    return field(default=default, repr=False, compare=False)


@dataclass
class Recipe:
    """The base of all recipes. A field is checked whenever it is set.

    `fp8_dpa` also quantizes the forward pass of attention: to NVFP4 under NVFP4BlockScaling, and to
    FP8 under the others. `fp8_mha` does the same; attention's inputs and output keep 16 bits.

    `backward_override` runs the backward pass in high precision, on the operands as they were
    given ("high_precision") or as the forward pass quantized them ("dequantized").

    `override_linear_precision` says of the GEMMs for y, dx and dw which run in high precision.
    """

    _: KW_ONLY
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = field(
        default_factory=lambda: os.environ.get("NVTE_BACKWARD_OVERRIDE") or None
    )
    override_linear_precision: tuple[bool, bool, bool] = (False, False, False)
    interval: int = _ignored(1)  # clients still pass it, though Transformer Engine has dropped it

    _CHECKS: ClassVar[dict[str, _Check]] = {
        "fp8_dpa": check_bool,
        "fp8_mha": check_bool,
        "backward_override": _among(None, "high_precision", "dequantized"),
        "override_linear_precision": _check_each_gemm,
        **dict.fromkeys(_OPERAND_SETTINGS, _refuse_operand_settings),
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
        return isinstance(self, DelayedScaling)

    def float8_current_scaling(self) -> bool:
        return isinstance(self, Float8CurrentScaling)

    def float8_per_tensor_scaling(self) -> bool:
        return self.delayed() or self.float8_current_scaling()

    def float8_block_scaling(self) -> bool:
        return isinstance(self, Float8BlockScaling)

    def custom(self) -> bool:
        return isinstance(self, CustomRecipe)


@dataclass
class DelayedScaling(Recipe):
    """FP8 with one scale per tensor, taken from the amaxes of earlier steps.

    Args:
        margin: the scale leaves a factor of 2^margin free above the amax.
        amax_compute_algo: "max", "most_recent", or a function from the [steps, tensors] history
            to an amax for each tensor.
        scaling_factor_compute_algo: a function (amax, scale, fp8_max, recipe) -> new scale.
        reduce_amax: take each amax over all ranks, which must then run the same layers.
    """

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[..., Any] = "max"
    scaling_factor_compute_algo: Callable[..., Any] | None = None
    reduce_amax: bool = True
    _: KW_ONLY
    # Megatron passes its layers' arguments to the recipe too.
    params_dtype: object = _ignored(None)
    device: object = _ignored(None)

    _CHECKS = Recipe._CHECKS | {
        "margin": _count(-100, 100),
        "fp8_format": _one_of(Format.E4M3, Format.HYBRID),
        "amax_history_len": _count(1, 2**20),
        "amax_compute_algo": _check_amax_algorithm,
        "scaling_factor_compute_algo": check_callable,
        "reduce_amax": check_bool,
        "backward_override": _only(None),
    }


@dataclass
class Float8CurrentScaling(Recipe):
    """FP8 with one scale per tensor, taken from the tensor itself."""

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID

    _CHECKS = Recipe._CHECKS | {
        "use_power_2_scales": check_bool,
        "fp8_format": _one_of(Format.E4M3, Format.HYBRID),
    }


@dataclass
class Float8BlockScaling(Recipe):
    """FP8 with one FP32 scale per 1x128 block (dimension 1) or 128x128 tile (dimension 2).

    The scales are powers of two unless `use_f32_scales` is set. At most one operand has tiles.
    """

    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    _: KW_ONLY
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1

    _CHECKS = Recipe._CHECKS | {
        "use_f32_scales": check_bool,
        "fp8_format": _one_of(Format.E4M3, Format.HYBRID),
        "x_block_scaling_dim": _among(1, 2),
        "w_block_scaling_dim": _among(1, 2),
        "grad_block_scaling_dim": _among(1, 2),
    }

    def __post_init__(self) -> None:
        self.tiled_operands()

    def tiled_operands(self) -> tuple[bool, bool, bool]:
        """Whether each of x, w and dy has 128x128 tiles."""
        x, w, dy = self.x_block_scaling_dim, self.w_block_scaling_dim, self.grad_block_scaling_dim
        if x + w + dy > 4:
            raise ValueError(
                "at most one of x_block_scaling_dim, w_block_scaling_dim and "
                "grad_block_scaling_dim may be 2: tensor cores cannot multiply tiles by tiles"
            )
        return x == 2, w == 2, dy == 2


@dataclass
class MXFP8BlockScaling(Recipe):
    """FP8 elements with one power-of-two scale per 32 along the reduction dimension."""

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

    Args:
        row_scaled_activation: a layer's input has an FP32 scale for each row, so that a token's
            result does not depend on the rest of its batch.
        nvfp4_4over6: "weights", "activations" or "all". Each of their blocks takes its amax to 4
            instead of 6 if its error is then smaller.
        nvfp4_4over6_e4m3_use_256: those among them whose largest block scale is 256 instead of
            448, so that their largest blocks can take 4 too.
        nvfp4_4over6_err_mode: the error that decides, "MAE" or "MSE".
        nvfp4_scale_search: "weights", "activations" or "all", without 4over6. Each of their blocks
            takes the best of five scales by squared error, under a tensor scale that is a power of
            two. Such weights have 1x16 blocks.
        nvfp4_rotated_backward: backward starts from the values that forward multiplied. Both
            operands of its GEMMs get a new random rotation each time, and are rounded by MS-EDEN.
            That replaces the Hadamard transform and the stochastic rounding above.
        nvfp4_attention: the GEMMs of attention that `fp8_dpa` quantizes, "qk" or "qk_pv".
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
    nvfp4_4over6_e4m3_use_256: str = "all"
    nvfp4_4over6_err_mode: str = "MAE"
    nvfp4_scale_search: str = "none"
    nvfp4_rotated_backward: bool = False
    nvfp4_attention: str = "qk_pv"
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3  # of the block scales

    _CHECKS = Recipe._CHECKS | {
        "disable_rht": check_bool,
        "disable_stochastic_rounding": check_bool,
        "disable_2d_quantization": check_bool,
        "row_scaled_activation": check_bool,
        "nvfp4_4over6": _among(*_NVFP4_OPERANDS),
        "nvfp4_4over6_e4m3_use_256": _among(*_NVFP4_OPERANDS),
        "nvfp4_4over6_err_mode": _among("MAE", "MSE"),
        "nvfp4_scale_search": _among(*_NVFP4_OPERANDS),
        "nvfp4_rotated_backward": check_bool,
        "nvfp4_attention": _among("qk", "qk_pv"),
        "fp4_format": _one_of(Format.E2M1),
        "fp8_format": _one_of(Format.E4M3),
    }

    def __post_init__(self) -> None:
        self.check_combination()

    def check_combination(self) -> None:
        both = {self.nvfp4_4over6, self.nvfp4_scale_search}
        if "none" not in both and both != {"weights", "activations"}:
            raise ValueError(
                f"nvfp4_4over6 is {self.nvfp4_4over6!r} and nvfp4_scale_search is "
                f"{self.nvfp4_scale_search!r}, but only one can choose an operand's scales"
            )

    @classmethod
    def accurate(cls, **fields: Any) -> NVFP4BlockScaling:
        """The NVFP4 recipe whose GEMMs have the least error. `fields` override its settings."""
        own: dict[str, Any] = {"nvfp4_scale_search": "all", "nvfp4_rotated_backward": True}
        return cls(**own | fields)


class QuantizerRole(NamedTuple):
    """What a CustomRecipe's factory is asked a quantizer for."""

    module_type: str = ""  # "linear" or "grouped_linear"
    tensor_type: str = ""  # "input", "weight" or "grad_output"
    name: str = ""  # the layer's, if it has one


def _check_factory(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function of a QuantizerRole, not {value!r}")


@dataclass
class CustomRecipe(Recipe):
    """Lets a function choose the quantizer of each tensor of each layer.

    Args:
        qfactory: takes a QuantizerRole, once for each, and returns one of this package's
            quantizers. A HybridQuantizer gives a tensor's two GEMMs different formats, and an
            IdentityQuantizer means high precision. One GEMM's operands must have the same format.
        fp8_format: not used, since the quantizers name their elements.
        quantization_alignment: the multiple to which Fp8Padding pads.
    """

    qfactory: Callable[[QuantizerRole], Any]
    fp8_format: Format = Format.HYBRID
    _: KW_ONLY
    quantization_alignment: int = 128
    # What the factory has answered, by module type and name.
    casts: dict[tuple[str, str], Any] = field(init=False, repr=False, compare=False)

    _CHECKS = Recipe._CHECKS | {
        "qfactory": _check_factory,
        "fp8_format": _one_of(Format.E4M3, Format.HYBRID),
        "quantization_alignment": _count(1, 2**20),
    }

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "qfactory":
            self.casts = {}


RECIPE_NAMES: dict[type[Recipe], str] = {
    MXFP8BlockScaling: "MXFP8",
    NVFP4BlockScaling: "NVFP4",
    Float8CurrentScaling: "FP8 current",
    DelayedScaling: "FP8 delayed",
    Float8BlockScaling: "FP8 block",
}
