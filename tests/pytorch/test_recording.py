"""From its third step on, a layer is one recorded call of the core per pass."""

import pytest
import torch
from helpers import RECIPES, assert_same, count_scales_as_started, each_recipe
from torch.testing._internal.logging_tensor import LoggingTensor

import transformer_engine.pytorch as te
from transformer_engine.common.plan import PRECISIONS
from transformer_engine.pytorch.quant import native


def step(layer, x, dy, recipe):
    torch.manual_seed(1)
    layer.zero_grad()
    layer.set_extra_state(torch.empty(0))
    x.grad = None
    with te.autocast(recipe=recipe):
        y = layer(x)
    if y.requires_grad:
        y.backward(dy)
    return [y.detach(), x.grad, layer.weight.grad, layer.bias.grad]


def check_replay(monkeypatch, layer, make_x, recipe, grad=True):
    """A replay on other tensors than the recorded ones gives what the usual way gives."""
    count_scales_as_started(monkeypatch)
    x, other = make_x(), make_x()
    dy, other_dy = torch.randn(2, len(x), layer.out_features, device=x.device)
    with torch.set_grad_enabled(grad):
        expected = step(layer, x, dy, recipe)
        step(layer, other, other_dy, recipe)
        monkeypatch.setattr(native, "quantize", None)
        monkeypatch.setattr(native, "gemm", None)
        assert_same(step(layer, x, dy, recipe), expected)


@each_recipe
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("shape", [(50, 100, 37), (128, 256, 64), (0, 32, 32), (4, 0, 8)])
def test_shapes(monkeypatch, target, recipe, precision, shape):
    te.set_matmul_precision(precision)
    layer = te.Linear(*shape[1:], device=target)
    layer.bias.data.normal_()
    check_replay(
        monkeypatch, layer, lambda: torch.randn(shape[:2], device=target).requires_grad_(), recipe
    )


@pytest.mark.parametrize("needs", ["x", "weight", "bias", "nothing"])
def test_each_gradient_alone(monkeypatch, target, needs):
    layer = te.Linear(64, 48, device=target)
    layer.weight.requires_grad_(needs == "weight")

    def make_x():
        return torch.randn(40, 64, device=target).requires_grad_(needs == "x")

    check_replay(monkeypatch, layer, make_x, RECIPES["nvfp4"], grad=needs != "nothing")


def test_other_strides_and_alignments_are_not_mistaken(target):
    layer, recipe = te.Linear(64, 64, device=target), RECIPES["mxfp8"]
    values, dy = torch.randn(64 * 64 + 1, device=target), torch.randn(64, 64, device=target)
    aligned, misaligned = values[:-1].view(64, 64), values[1:].view(64, 64)
    for x in (aligned, aligned, aligned, misaligned, aligned.T, torch._neg_view(aligned)):
        assert_same(
            step(layer, x, dy, recipe),
            step(layer, x.resolve_neg().contiguous().clone(), dy, recipe),
        )


@each_recipe
def test_operands_that_a_hook_has_wrapped_are_not_mistaken(monkeypatch, target, recipe):
    count_scales_as_started(monkeypatch)
    torch.manual_seed(0)
    layer = te.Linear(64, 64, device=target)
    x, dy = torch.randn(2, 64, 64, device=target)
    expected = [step(layer, x, dy, recipe) for _ in range(3)][-1]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, LoggingTensor):
        assert_same(step(layer, x, dy, recipe), expected)
