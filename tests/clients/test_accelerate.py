"""accelerate's FP8 training, which swaps the layers and enters the autocast itself."""

import pytest
import torch

import transformer_engine.pytorch as te

accelerate = pytest.importorskip("accelerate")


@pytest.fixture(autouse=True)
def forget_accelerator(installed):
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fp8_format": "E4M3", "amax_history_len": 4, "amax_compute_algo": "max", "margin": 1},
        {"use_mxfp8_block_scaling": True},
    ],
    ids=["default", "delayed", "mxfp8"],
)
def test_training_and_resuming(witness, tmp_path, options):
    handlers = [accelerate.utils.TERecipeKwargs(**options)]
    accelerator = accelerate.Accelerator(mixed_precision="fp8", kwargs_handlers=handlers, cpu=True)
    model = torch.nn.Sequential(
        torch.nn.Linear(32, 64), torch.nn.LayerNorm(64), torch.nn.GELU(), torch.nn.Linear(64, 16)
    )
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-2))
    assert isinstance(model[1], te.LayerNorm)
    x, target = (torch.randn(40, width, device=model[0].weight.device) for width in (32, 16))

    def train(steps):
        for _ in range(steps):
            loss = (model(x) - target).square().mean()
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            witness.losses.append(loss.item())
        return witness.losses[-steps:]

    train(10)
    witness.assert_trained_in_fp8(2)
    accelerator.save_state(tmp_path)
    expected = train(3)
    accelerator.load_state(tmp_path)
    assert train(3) == expected
