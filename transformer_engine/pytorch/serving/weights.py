"""The weights that a checkpoint can hold quantized: those of GEMMs, and stacks of experts."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module

from transformer_engine.common.spec import CastSpec
from transformer_engine.pytorch.models.conversion import Skip, skipped_layers, survey
from transformer_engine.pytorch.models.fusion.blocks import fusion_of
from transformer_engine.pytorch.models.layer_names import without_wrappers
from transformer_engine.pytorch.models.weight_gemms import WeightGemm, gemms_of, qualified
from transformer_engine.pytorch.module import merged_weights
from transformer_engine.pytorch.module.dense import DenseModule
from transformer_engine.pytorch.moe.experts import RoutedExperts
from transformer_engine.pytorch.tensor import QuantizedTensor

_STACKS = ("gate_up_proj", "up_proj", "down_proj")  # in transformers' interface for experts


class ExpertStack(NamedTuple):
    """A parameter that holds one matrix for each expert. It has the members of a `WeightGemm`."""

    path: str
    layer: Module
    parameter: str

    @property
    def name(self) -> str:
        return qualified(self.path, self.parameter)

    @property
    def parts(self) -> dict[str, int]:
        return {self.parameter: len(getattr(self.layer, self.parameter))}

    @property
    def is_transposed(self) -> bool:
        """Whether the parameter is [experts, in_features, out_features]."""
        return bool(getattr(self.layer, "is_transposed", False))

    def matrix(self) -> Tensor:
        """Returns the stack as [experts, out_features, in_features]."""
        stack: Tensor = getattr(self.layer, self.parameter)
        return stack.transpose(1, 2) if self.is_transposed else stack


Weight = WeightGemm | ExpertStack


def stacks_of(path: str, module: Module) -> list[ExpertStack]:
    """The stacks among a module's own parameters, in the order in which they multiply."""
    if isinstance(module, RoutedExperts):
        return [ExpertStack(path, module, name) for name in ("w1", "w2")]
    if not hasattr(module, "is_transposed"):
        return []
    held = {name for name, p in module.named_parameters(recurse=False) if p.dim() == 3}
    return [ExpertStack(path, module, name) for name in _STACKS if name in held]


def weights_of(model: Module) -> list[Weight]:
    stacks = (stack for each in model.named_modules() for stack in stacks_of(*each))
    return [*gemms_of(model), *stacks]


def other_stacks(model: Module) -> list[str]:
    """The keys of stacked experts that do not follow transformers' interface, as Llama 4's."""
    known = {stack.name for each in model.named_modules() for stack in stacks_of(*each)}
    stacks = (name for name, p in model.named_parameters() if p.dim() == 3 and "expert" in name)
    return [name for name in stacks if name not in known]


def shapes_of(weight: Weight) -> dict[str, tuple[int, ...]]:
    """The key of each part of a weight, with its shape as a part of `matrix()`."""
    path, rest = without_wrappers(weight.path), weight.matrix().shape[1:]
    return {qualified(path, part): (count, *rest) for part, count in weight.parts.items()}


def merged_spec(weight: Weight) -> CastSpec | None:
    """The spec that a weight was packed in until an adapter was merged into it."""
    return merged_weights.merged_spec(weight.layer, next(iter(weight.parts)))


def packed_amaxes(weight: Weight) -> list[float]:
    """The amax of each matrix of a weight that was NVFP4 until an adapter was merged into it."""
    return merged_weights.packed_amaxes(weight.layer, next(iter(weight.parts)))


def own_spec(weight: Weight) -> CastSpec | None:
    """The spec that a weight is packed in, or was until a merge."""
    matrix = weight.matrix()
    return matrix._spec if isinstance(matrix, QuantizedTensor) else merged_spec(weight)


def is_ours(weight: Weight) -> bool:
    """Whether its layer multiplies it quantized, at least under a recipe."""
    if isinstance(weight.layer, DenseModule | RoutedExperts) or own_spec(weight) is not None:
        return True
    return isinstance(weight, ExpertStack) and fusion_of(weight.layer) is not None


def skipped_weights(weights: list[Weight], skip: Skip | Iterable[Skip] | None) -> list[Weight]:
    layers = skipped_layers({weight.layer: [weight.path] for weight in weights}, skip)
    return [weight for weight in weights if weight.layer in layers]


def choose(
    model: Module, skip: Skip | Iterable[Skip] | None, all_stacks: bool = False
) -> list[Weight]:
    """Returns the weights of our layers, or without any those that `convert` would take."""
    weights = weights_of(model)
    layers = {weight.layer for weight in weights if is_ours(weight)}
    if not any(isinstance(layer, DenseModule) for layer in layers):
        layers, all_stacks = layers.union(map(model.get_submodule, survey(model).converted)), True
    if all_stacks:
        layers |= {weight.layer for weight in weights if isinstance(weight, ExpertStack)}
    layers -= {weight.layer for weight in skipped_weights(weights, skip)}
    return [weight for weight in weights if weight.layer in layers and all(weight.matrix().shape)]
