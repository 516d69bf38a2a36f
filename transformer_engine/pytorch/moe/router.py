"""Top-k routing and its load-balancing loss, in plain PyTorch. Scores are computed in FP32."""

from __future__ import annotations

import enum

import torch
from torch import Tensor

from transformer_engine.common.arguments import check_choice, check_count, refuse
from transformer_engine.pytorch.tensor.arguments import check_floats, check_integers, check_shape

_SCORE_FUNCTIONS = ("softmax", "sigmoid", "sqrtsoftplus")


class RoutingMapFormat(enum.IntEnum):
    BYTEMAP = 0  # one bool per token and expert


def _at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _scores(logits: Tensor, score_function: str) -> Tensor:
    if score_function == "softmax":
        return logits.softmax(-1)
    if score_function == "sigmoid":
        return logits.sigmoid()
    # Where softplus underflows, the root's slope would be infinite.
    return torch.nn.functional.softplus(logits).clamp(min=torch.finfo(logits.dtype).tiny).sqrt()


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


def _mask_of(chosen: Tensor, like: Tensor) -> Tensor:
    return torch.zeros(like.shape, dtype=torch.bool, device=like.device).scatter(-1, chosen, True)


def _check_logits(logits: Tensor, topk: int, score_function: str) -> Tensor:
    check_choice("score_function", score_function, _SCORE_FUNCTIONS)
    leading = logits.shape[:-1] if isinstance(logits, Tensor) else ()
    logits = check_floats("logits", logits, (*leading, "experts"))
    if check_count("topk", topk, minimum=1) > logits.shape[-1]:
        raise ValueError(f"topk is {topk} but logits has {logits.shape[-1]} experts")
    return logits


def _within_best_groups(keys: Tensor, topk: int, num_groups: int | None, group_topk: int) -> Tensor:
    """Hides the other groups. A group is rated by the sum of its topk / group_topk best keys."""
    groups, experts = check_count("num_groups", num_groups, minimum=1), keys.shape[-1]
    if experts % groups:
        raise ValueError(f"num_groups is {groups}, which does not divide {experts} experts")
    size = experts // groups
    if group_topk > min(groups, topk) or group_topk * size < topk:
        raise ValueError(
            f"group_topk is {group_topk}; it must be at most num_groups={groups} and topk={topk}, "
            f"and that many groups of {size} must hold topk experts"
        )
    grouped = keys.unflatten(-1, (groups, size))
    ratings = grouped.topk(topk // group_topk).values.sum(-1)
    kept = _mask_of(ratings.topk(group_topk).indices, ratings)
    return torch.where(kept[..., None], grouped, -torch.inf).flatten(-2)


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
    routing_map_format: RoutingMapFormat = RoutingMapFormat.BYTEMAP,
    topk_indices: Tensor | None = None,
    qb_histogram: Tensor | None = None,
    qb_bin_bounds: Tensor | None = None,
    qb_histogram_mode: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Chooses `topk` experts per token. Returns weights and a mask, both shaped like `logits`.

    Args:
        logits: [..., experts].
        use_pre_softmax: take the softmax over all experts, not over the chosen ones.
        num_groups, group_topk: choose only within the `group_topk` best of `num_groups` groups.
            None, 0 or -1 for `group_topk` sets no such limit.
        scaling_factor: multiplies the weights, unless it is None or 0.
        score_function: "softmax", "sigmoid" or "sqrtsoftplus". With the last two, the chosen scores
            are made to sum to one if there are several.
        expert_bias: [experts], added to the scores for the choice but not for the weights.
        topk_indices: [..., topk]; is filled with the choices and returned in place of the mask.
    """
    refuse(
        "fused_topk_with_score_function",
        routing_map_format=(routing_map_format, RoutingMapFormat.BYTEMAP),
        qb_histogram=(qb_histogram, None),
        qb_bin_bounds=(qb_bin_bounds, None),
        qb_histogram_mode=(qb_histogram_mode, None),
    )
    logits = _check_logits(logits, topk, score_function)
    late_softmax = score_function == "softmax" and not use_pre_softmax
    scores = _at_least_fp32(logits)
    scores = scores if late_softmax else _scores(scores, score_function)

    keys = scores.detach()
    if expert_bias is not None:
        if score_function == "softmax":
            raise ValueError("expert_bias needs score_function 'sigmoid' or 'sqrtsoftplus'")
        keys = keys + check_floats("expert_bias", expert_bias, logits.shape[-1:], logits.device)
    if group_topk is not None and check_count("group_topk", group_topk, minimum=-1) > 0:
        keys = _within_best_groups(keys, topk, num_groups, group_topk)
    chosen = keys.topk(topk).indices

    weights = scores.gather(-1, chosen)
    if late_softmax:
        weights = weights.softmax(-1)
    elif score_function != "softmax" and topk > 1:
        weights = _normalized(weights)
    if scaling_factor:
        weights = weights * scaling_factor
    probs = scores.new_zeros(logits.shape).scatter(-1, chosen, weights).to(logits.dtype)
    if topk_indices is None:
        return probs, _mask_of(chosen, logits)
    check_integers("topk_indices", topk_indices, chosen.shape, logits.device)
    if logits.shape[-1] - 1 > torch.iinfo(topk_indices.dtype).max:
        raise TypeError(f"topk_indices is {topk_indices.dtype}, too narrow to number the experts")
    return probs, topk_indices.copy_(chosen)


def fused_compute_score_for_moe_aux_loss(
    logits: Tensor,
    topk: int,
    score_function: str,
    routing_map_format: RoutingMapFormat = RoutingMapFormat.BYTEMAP,
) -> tuple[Tensor, Tensor]:
    """The mask of each token's `topk` best experts, and FP32 scores that sum to one over all."""
    refuse(
        "fused_compute_score_for_moe_aux_loss",
        routing_map_format=(routing_map_format, RoutingMapFormat.BYTEMAP),
    )
    scores = _scores(_at_least_fp32(_check_logits(logits, topk, score_function)), score_function)
    if score_function != "softmax":
        scores = _normalized(scores)
    return _mask_of(scores.topk(topk).indices, scores), scores


def fused_moe_aux_loss(
    probs: Tensor,
    tokens_per_expert: Tensor,
    total_num_tokens: int | Tensor,
    num_experts: int,
    topk: int,
    coeff: float,
    deterministic: bool = True,
) -> Tensor:
    """The Switch Transformer's balancing loss, which is `coeff` when the load is even.

    That is coeff x num_experts x the sum over experts of (share of choices) x (mean score).
    `probs` is [tokens, columns] and `tokens_per_expert` is [columns]; a loss per sequence has
    num_experts columns for each. The result is the same in every run, whatever `deterministic`.
    """
    probs = check_floats("probs", probs, ("tokens", "experts"))
    check_shape("tokens_per_expert", tokens_per_expert, probs.shape[1:], probs.device)
    factor = coeff * check_count("num_experts", num_experts, 1) / check_count("topk", topk, 1)
    if isinstance(total_num_tokens, Tensor):
        total_num_tokens = total_num_tokens.clamp(min=1)
    elif total_num_tokens < 0:
        raise ValueError(f"total_num_tokens must be at least 0, not {total_num_tokens}")
    else:
        total_num_tokens = max(total_num_tokens, 1)
    mean_scores = _at_least_fp32(probs).sum(0) / total_num_tokens
    return ((mean_scores * tokens_per_expert).sum() * factor / total_num_tokens).to(probs.dtype)
