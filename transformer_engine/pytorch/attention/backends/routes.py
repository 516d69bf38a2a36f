"""Chooses the attention back end: the first in the table that is allowed and does not refuse."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import torch

from transformer_engine.common.arguments import check_choice
from transformer_engine.common.library import NotSupportedError, log
from transformer_engine.pytorch.attention.backends.first_use import (
    card_of,
    check_on_first_use,
    forget_attention_checks,
)
from transformer_engine.pytorch.attention.backends.interface import (
    FEW_QUERIES,
    AttentionBackend,
    ForwardBackend,
    Problem,
)
from transformer_engine.pytorch.attention.backends.native import decode
from transformer_engine.pytorch.attention.backends.native.attention import SM90, SM120
from transformer_engine.pytorch.attention.backends.native.quantized_attention import FP8, NVFP4
from transformer_engine.pytorch.attention.backends.reference import attention as reference
from transformer_engine.pytorch.attention.backends.reference import (
    quantized as quantized_reference,
)
from transformer_engine.pytorch.attention.backends.sdpa import cudnn, flash, masked
from transformer_engine.pytorch.attention.backends.triton import attention as triton

_FUSED, _FLASH, _UNFUSED = _SWITCHES = "NVTE_FUSED_ATTN", "NVTE_FLASH_ATTN", "NVTE_UNFUSED_ATTN"


class Row(NamedTuple):
    backend: ForwardBackend
    switch: str  # the variable that turns it off
    cards: tuple[str, ...] = ("",)  # how the names start of the cards that take it unasked
    ours: bool = False  # so it is checked on first use, on a card that we have not run
    first_on: tuple[str, ...] = ()  # the cards on which it goes before all others
    fewest_queries: int = 1  # that it takes unasked
    most_queries: float = math.inf
    loses_to_cudnn: Callable[[Problem], bool] = lambda problem: False


def _sm90_is_slower(problem: Problem) -> bool:
    """As `python -m benchmarks hopper_attention` finds. In training, backward makes up for it."""
    return not problem.training and (problem.max_q <= 512 or 160 < problem.head_dim <= 192)


BACKENDS: tuple[Row, ...] = (
    Row(decode, _FUSED, cards=("sm",), ours=True, most_queries=FEW_QUERIES),
    # Its tiles hold up to 256 queries and it does not split the keys, so it is slow at decoding.
    Row(SM120, _FUSED, cards=("sm12",), ours=True, fewest_queries=128),
    Row(
        SM90, _FUSED, cards=("sm90",), ours=True, fewest_queries=64, loses_to_cudnn=_sm90_is_slower
    ),
    Row(cudnn, _FUSED, cards=("sm90", "sm10")),
    Row(flash, _FLASH),
    Row(triton, _FUSED, cards=("gfx942", "sm8", "sm90", "sm12"), ours=True, first_on=("gfx942",)),
    Row(masked, _FLASH),
    Row(reference, _UNFUSED),
)
# A name that is forced holds for the 16-bit backward pass too, so these share the names above.
QUANTIZED_BACKENDS: tuple[Row, ...] = (
    Row(NVFP4, _FUSED, cards=("sm12",), ours=True),
    Row(FP8, _FUSED, cards=("sm90",), ours=True),
    Row(quantized_reference, _UNFUSED),
)


class Choice(NamedTuple):
    """The back end that runs, and for each of the others the reason why it does not."""

    backend: ForwardBackend
    refusals: dict[str, str]

    @property
    def name(self) -> str:
        return self.backend.NAME

    def __repr__(self) -> str:
        return "\n".join([self.name, *(f"  not {n}: {why}" for n, why in self.refusals.items())])


class _State:
    forced = ""
    last: Choice | None = None


_STATE = _State()


def backend_names() -> list[str]:
    return [row.backend.NAME for row in BACKENDS]


@contextlib.contextmanager
def attention_backend(name: str) -> Iterator[None]:
    """Inside, attention runs on this back end or raises. "auto" leaves the choice free."""
    check_choice("name", name, ["auto", *backend_names()])
    before, _STATE.forced = _STATE.forced, name
    try:
        yield
    finally:
        _STATE.forced = before


def last_attention_backend() -> Choice | None:
    """The back end of the latest attention call, and why the others did not run."""
    return _STATE.last


@torch.compiler.assume_constant_result
def _environment() -> tuple[str, str, str]:
    get = os.environ.get
    flags = f"{get(_FUSED) or 1} {get(_FLASH) or 1} {get(_UNFUSED) or 1}"
    return get("NVTE_ATTN_BACKEND") or "auto", flags, get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") or "1"


def read_switches() -> tuple[str, bool]:
    """What steers the choice, as text that can cross an operator; and whether to be repeatable."""
    wanted, flags, nondeterministic = _environment()
    check_choice("NVTE_ALLOW_NONDETERMINISTIC_ALGO", nondeterministic, ("0", "1"))
    deterministic = nondeterministic == "0" or torch.are_deterministic_algorithms_enabled()
    return f"{flags} {_STATE.forced or wanted}", deterministic


def only_reference(switches: str) -> str:
    return f"{switches.rpartition(' ')[0]} {reference.NAME}"


def _why_not(row: Row, problem: Problem, wanted: str, flags: dict[str, str]) -> str | None:
    if wanted == "auto":
        card = card_of(problem.device)
        if flags[row.switch] == "0":
            return f"{row.switch}=0"
        if row.ours and os.environ.get("NVTE_BACKEND") == "reference":
            return "NVTE_BACKEND=reference"
        if not card.startswith(row.cards):
            return f"{card} takes it only when asked to"
        if problem.max_q < row.fewest_queries:
            return f"it takes fewer than {row.fewest_queries} queries only when asked to"
        if problem.max_q > row.most_queries:
            return f"it takes more than {row.most_queries} queries only when asked to"
        if row.loses_to_cudnn(problem) and cudnn.why_not(problem) is None:
            return "cuDNN is faster here"
    elif wanted != row.backend.NAME:
        return f"{wanted} was asked for"
    return row.backend.why_not(problem)


@functools.cache
def _warn_once(device: torch.device, kind: torch.dtype | str, extras: tuple[str, ...]) -> None:
    warnings.warn(
        f"{kind} attention{' with ' if extras else ''}{', '.join(extras)} on {device} takes the "
        "slow reference back end; NVTE_DEBUG=1 says why",
        RuntimeWarning,
        stacklevel=2,
    )


@functools.lru_cache(maxsize=1024)  # lengths change at every step of generation
def _choose(problem: Problem, switches: str) -> Choice:
    *values, wanted = switches.split(" ", len(_SWITCHES))
    flags = dict(zip(_SWITCHES, values, strict=True))
    for name, value in flags.items():
        check_choice(name, value, ("0", "1"))
    check_choice("NVTE_ATTN_BACKEND", wanted, ["auto", *backend_names()])

    chosen, refusals, card = None, {}, card_of(problem.device)
    quantized = problem.quantization != "none"
    rows = QUANTIZED_BACKENDS if quantized else BACKENDS
    for row in sorted(rows, key=lambda row: card not in row.first_on):
        if chosen is not None:
            refusals[row.backend.NAME] = f"{chosen.backend.NAME} comes first"
        elif (reason := _why_not(row, problem, wanted, flags)) is not None:
            refusals[row.backend.NAME] = reason
        else:
            chosen = row
    if chosen is None:
        reasons = [f"{name}: {why}" for name, why in refusals.items() if wanted in ("auto", name)]
        reasons = reasons or [f"{wanted}: it has no {problem.quantization} attention"]
        raise NotSupportedError(f"no attention back end takes this call. {'; '.join(reasons)}")

    choice = Choice(chosen.backend, refusals)
    log(f"attention for {problem} runs on {choice!r}")
    if chosen.ours:
        check_on_first_use(chosen.backend, problem)
    if choice.name == reference.NAME and wanted == "auto" and (quantized or card != "cpu"):
        kind = problem.quantization if quantized else problem.dtype
        _warn_once(problem.device, kind, problem.extras)
    return choice


def choose(problem: Problem, switches: str) -> ForwardBackend:
    _STATE.last = choice = _choose(problem, switches)
    return choice.backend


def choose_backward(problem: Problem, switches: str) -> AttentionBackend:
    """For a problem that is not quantized."""
    return cast("AttentionBackend", choose(problem, switches))


def forget_attention_routes() -> None:
    """Makes the next call choose and check afresh."""
    _choose.cache_clear()
    _warn_once.cache_clear()
    forget_attention_checks()
