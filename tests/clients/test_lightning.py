"""Lightning's TransformerEnginePrecision, under Trainer and Fabric."""

import pytest
import torch

import transformer_engine.pytorch as te

lightning = pytest.importorskip("lightning")
pytestmark = [
    pytest.mark.usefixtures("installed"),
    # The plugin always opens a CUDA autocast.
    pytest.mark.filterwarnings("ignore:.*CUDA is not available"),
]
ACCELERATOR = "cuda" if torch.cuda.is_available() else "cpu"


def network():
    nn = torch.nn
    return nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 16))


class Regression(lightning.LightningModule):
    def __init__(self, losses):
        super().__init__()
        self.network, self.losses = network(), losses

    def training_step(self, batch):
        loss = (self.network(batch[0]) - batch[1]).square().mean()
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


def test_trainer(witness, tmp_path):
    model = Regression(witness.losses)
    trainer = lightning.Trainer(
        accelerator=ACCELERATOR,
        devices=1,
        precision="transformer-engine",
        max_epochs=1,
        barebones=True,
        default_root_dir=tmp_path,
    )
    trainer.fit(model, iter([(torch.randn(40, 32), torch.randn(40, 16))] * 12))
    witness.assert_trained_in_fp8(2)
    assert isinstance(model.network[1], te.LayerNorm)
    assert model.network[0].weight.dtype == torch.bfloat16


def test_fabric_builds_our_layers_in_place_of_pytorchs(witness):
    plugin = lightning.fabric.plugins.TransformerEnginePrecision(
        weights_dtype=torch.bfloat16,
        recipe={"fp8_format": "E4M3", "amax_history_len": 4},
        replace_layers=True,
    )
    fabric = lightning.Fabric(accelerator=ACCELERATOR, devices=1, plugins=plugin)
    with fabric.init_module():
        model = network()
    assert isinstance(model[0], te.Linear) and isinstance(model[1], te.LayerNorm)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 1e-2))
    x, target = fabric.to_device((torch.randn(40, 32), torch.randn(40, 16)))
    for _ in range(12):
        loss = (model(x) - target).square().mean()
        optimizer.zero_grad()
        fabric.backward(loss)
        optimizer.step()
        witness.losses.append(loss.item())
    witness.assert_trained_in_fp8(2)
