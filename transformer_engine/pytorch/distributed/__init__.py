"""Training on several ranks, and activation checkpointing."""

from transformer_engine.pytorch.distributed.collectives import (
    gather_along_first_dim,
    reduce_scatter_along_first_dim,
)
from transformer_engine.pytorch.distributed.fsdp import prepare_te_modules_for_fsdp
from transformer_engine.pytorch.distributed.recompute import (
    activation_recompute_forward,
    checkpoint,
    in_fp8_activation_recompute_phase,
    is_fp8_activation_recompute_enabled,
)
from transformer_engine.pytorch.rng_tracker import CudaRNGStatesTracker, get_all_rng_states

__all__ = [
    "CudaRNGStatesTracker",
    "activation_recompute_forward",
    "checkpoint",
    "gather_along_first_dim",
    "get_all_rng_states",
    "in_fp8_activation_recompute_phase",
    "is_fp8_activation_recompute_enabled",
    "prepare_te_modules_for_fsdp",
    "reduce_scatter_along_first_dim",
]
