"""Small models to export, and a reader of checkpoints that shares no code with the library."""

import torch
from safetensors.torch import load_file
from torch import nn

import transformer_engine.pytorch as te
from transformer_engine.common.recipe import MXFP8BlockScaling, NVFP4BlockScaling

NVFP4, MXFP8 = NVFP4BlockScaling(), MXFP8BlockScaling()
LAYOUTS = ("compressed-tensors", "modelopt")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj = nn.Linear(32, 32)
        self.k_proj, self.v_proj = nn.Linear(32, 8, False), nn.Linear(32, 24, False)
        self.gate_proj, self.up_proj = nn.Linear(32, 64, False), nn.Linear(32, 64, False)
        self.down_proj = nn.Linear(64, 32, False)
        self.register_buffer("steps", torch.tensor(3))

    def forward(self, x):
        x = x + self.q_proj(x) * torch.cat([self.k_proj(x), self.v_proj(x)], -1)
        return x + self.down_proj(self.gate_proj(x).sigmoid() * self.up_proj(x))


class Model(nn.Module):
    """With the names of a Llama, a tied head, and weights whose amaxes differ."""

    def __init__(self):
        super().__init__()
        self.embed, self.block = nn.Embedding(10, 32), Block()
        self.lm_head = nn.Linear(32, 10, False)
        self.lm_head.weight = self.embed.weight
        self.block.k_proj.weight.detach().mul_(2.3)
        self.block.up_proj.weight.detach().mul_(0.7)

    def forward(self, tokens):
        return self.lm_head(self.block(self.embed(tokens)))


def converted(device="cpu"):
    model = Model().to(device)
    te.convert(model)
    return model


def tokens(device="cpu"):
    return torch.arange(30, device=device).view(3, 10) % 10


def run(model, x, recipe):
    with torch.no_grad(), te.autocast(enabled=recipe is not None, recipe=recipe):
        return model(x)


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def stored_weight(tensors, key):
    """In FP64, by the layouts' own definitions."""
    codes, scales = tensors.get(f"{key}_packed", tensors.get(key)), tensors[f"{key}_scale"]
    if scales.dtype == torch.uint8:
        return codes.double() * (scales.double() - 127).exp2().repeat_interleave(32, 1)
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()
    values = torch.cat([E2M1, -E2M1])[nibbles] * scales.double().repeat_interleave(16, 1)
    if f"{key}_packed" in tensors:
        return values / tensors[f"{key}_global_scale"].double()
    return values * tensors[f"{key}_scale_2"].double()
