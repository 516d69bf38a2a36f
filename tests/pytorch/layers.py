"""Each layer that multiplies by weights, small and ragged, as a function from [..., 100] inputs."""

import pytest
import torch

import transformer_engine.pytorch as te

WIDTH = 100


class Experts(te.GroupedLinear):
    """Gives a quarter of the rows, none, and the rest to its three experts."""

    def forward(self, x, is_first_microbatch=None):
        rows = x.shape[:-1].numel()
        return super().forward(x, [rows // 4, 0, rows - rows // 4], is_first_microbatch)


LAYERS = {
    "linear": lambda **options: te.Linear(WIDTH, 37, **options),
    "norm-linear": lambda **options: te.LayerNormLinear(WIDTH, 37, **options),
    "mlp": lambda **options: te.LayerNormMLP(WIDTH, 72, **options),
    "swiglu": lambda **options: te.LayerNormMLP(
        WIDTH, 45, normalization="RMSNorm", activation="swiglu", bias=False, **options
    ),
    "experts": lambda **options: Experts(3, WIDTH, 37, **options),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


def batch(layer, rows=48):
    """x and dy."""
    like = next(layer.parameters())
    widths = (WIDTH, getattr(layer, "out_features", WIDTH))
    return [torch.randn(rows, width, dtype=like.dtype, device=like.device) for width in widths]


def weights_of(layer):
    return [parameter for parameter in layer.parameters() if parameter.dim() == 2]
