"""autocast, the matmul precision, and what this machine supports."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from transformer_engine.common.arguments import check_bool, check_choice, refuse
from transformer_engine.common.library import NotSupportedError
from transformer_engine.common.plan import PRECISIONS, plan_for
from transformer_engine.common.recipe import MXFP8BlockScaling, Recipe
from transformer_engine.pytorch.kernels import route_for
from transformer_engine.pytorch.state.checkpoints import pin_checkpoints
from transformer_engine.pytorch.state.current import STATE, Scope

__all__ = [
    "autocast",
    "check_fp8_block_scaling_support",
    "check_fp8_support",
    "check_mxfp8_support",
    "check_nvfp4_support",
    "fp8_autocast",
    "get_default_fp8_recipe",
    "get_matmul_precision",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "set_matmul_precision",
]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def get_default_fp8_recipe() -> Recipe:
    """The recipe of an autocast that names none."""
    return MXFP8BlockScaling()


class autocast:
    """Quantizes the layers that are called inside. Backward follows its forward, wherever it runs.

    Works as a context manager or a decorator. The setting is global to the process.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | None = None,
        amax_reduction_group: object = None,
        _graph: bool = False,
    ) -> None:
        check_bool("enabled", enabled)
        if calibrating or amax_reduction_group is not None or _graph:
            refuse(
                "autocast",
                calibrating=(calibrating, False),
                amax_reduction_group=(amax_reduction_group, None),
                _graph=(_graph, False),
            )
        self._enabled = enabled
        self._recipe = get_default_fp8_recipe() if recipe is None else recipe
        self._scopes: list[Scope] = []

    def __enter__(self) -> None:
        plan = plan_for(self._recipe)
        pin_checkpoints()
        self._scopes.append(STATE.enter(plan if self._enabled else None))

    def __exit__(self, *exception: object) -> None:
        STATE.leave(self._scopes.pop())

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def inside(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with self:
                return function(*args, **kwargs)

        return inside


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: object = None,
    _graph: bool = False,
    *,
    recipe: Recipe | None = None,
) -> autocast:
    """`autocast` under its older name and argument names."""
    if recipe is not None and fp8_recipe is not None:
        raise TypeError("fp8_autocast takes recipe or fp8_recipe, not both")
    return autocast(
        enabled, calibrating, fp8_recipe if recipe is None else recipe, fp8_group, _graph
    )


def set_matmul_precision(precision: str) -> None:
    """Chooses "exact", "default" or "fast" products for the forward passes from now on."""
    check_choice("precision", precision, PRECISIONS)
    STATE.precision = precision


def get_matmul_precision() -> str:
    return STATE.current_precision()


def default_device() -> torch.device:
    """The current GPU if there is one, else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _check_support(format: str) -> tuple[bool, str]:
    try:
        route_for(default_device(), format, STATE.precision)
    except NotSupportedError as error:
        return False, str(error)
    return True, ""


def check_mxfp8_support() -> tuple[bool, str]:
    """Whether MXFP8 runs on the default device, natively or not, and if not, the fix."""
    return _check_support("mxfp8")


def check_nvfp4_support() -> tuple[bool, str]:
    """Whether NVFP4 runs on the default device, natively or not, and if not, the fix."""
    return _check_support("nvfp4")


def check_fp8_support() -> tuple[bool, str]:
    return False, "per-tensor FP8 scaling is not implemented; use MXFP8BlockScaling"


def check_fp8_block_scaling_support() -> tuple[bool, str]:
    return False, "128-wide FP8 block scaling is not implemented; use MXFP8BlockScaling"


def _answer(support: tuple[bool, str], return_reason: bool) -> bool | tuple[bool, str]:
    return support if return_reason else support[0]


def is_mxfp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    return _answer(check_mxfp8_support(), return_reason)


def is_nvfp4_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    return _answer(check_nvfp4_support(), return_reason)


def is_fp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    return _answer(check_fp8_support(), return_reason)


def is_fp8_block_scaling_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    return _answer(check_fp8_block_scaling_support(), return_reason)
