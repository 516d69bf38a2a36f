import pytest
import torch
from torch.testing import assert_close

from transformer_engine.pytorch.attention import RotaryPositionEmbedding
from transformer_engine.pytorch.attention.rope import apply_rotary_pos_emb


def by_complex_numbers(x, start, width, interleaved):
    """x is [s, h, d]."""
    pair = torch.arange(width // 2)
    first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + width // 2)
    angles = (start + torch.arange(len(x)))[:, None, None] * 500.0 ** (-2 * pair.double() / width)
    z = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles).to(x.device)
    x = x.clone()
    x[..., first], x[..., second] = z.real.float(), z.imag.float()
    return x


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("percent", [1.0, 0.5])
@pytest.mark.parametrize("starts", [None, [3, 0]])
def test_every_format_turns_pairs_by_their_positions(device, interleaved, percent, starts):
    embedding = RotaryPositionEmbedding(8, percent, rotary_base=500, interleaved=interleaved)
    freqs, x = embedding(9).to(device), torch.randn(2, 5, 3, 8, device=device)
    rows = zip(x, starts or [0, 0], strict=True)
    expected = torch.stack(
        [by_complex_numbers(*row, int(8 * percent), interleaved) for row in rows]
    )
    options = {"start_positions": starts and torch.tensor(starts), "interleaved": interleaved}
    assert_close(apply_rotary_pos_emb(x, freqs, "bshd", **options), expected)
    assert_close(
        apply_rotary_pos_emb(x.transpose(0, 1), freqs, **options), expected.transpose(0, 1)
    )
    packed, edges = torch.cat([x[0, :2], x[1]]), torch.tensor([0, 2, 7], device=device)
    got = apply_rotary_pos_emb(packed, freqs, "thd", cu_seqlens=edges, **options)
    assert_close(got, torch.cat([expected[0, :2], expected[1]]))


def test_offsets_and_interpolation():
    plain = RotaryPositionEmbedding(8)
    assert plain(5).shape == (5, 1, 1, 8) and torch.equal(plain(3, offset=2), plain(5)[2:])
    stretched = RotaryPositionEmbedding(8, 1.0, 2, 4)
    assert_close(stretched(8), plain(8) / 2)
    assert_close(stretched(16), plain(16) / 4)


def test_a_module_from_the_meta_device_gets_its_frequencies_back(device):
    with torch.device("meta"):
        rope = RotaryPositionEmbedding(8)
    rope.to_empty(device=device).reset_parameters()
    assert_close(rope(2)[1].flatten().cpu(), torch.tensor([1, 0.1, 0.01, 0.001] * 2))


def test_a_model_in_bfloat16_keeps_exact_angles_and_rounds_once():
    freqs = RotaryPositionEmbedding(8).bfloat16()(5000).cpu()
    assert torch.equal(freqs, RotaryPositionEmbedding(8)(5000).cpu())
    x = torch.randn(5000, 1, 1, 8).bfloat16()
    expected = apply_rotary_pos_emb(x.float(), freqs).bfloat16()
    assert torch.equal(apply_rotary_pos_emb(x, freqs), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("freqs", {"freqs": torch.zeros(4, 1, 1, 8)}),
        ("freqs", {"freqs": torch.zeros(5, 1, 1, 10)}),
        ("freqs", {"freqs": torch.zeros(5, 8)}),
        ("freqs", {"start_positions": torch.tensor([0, 1])}),
        ("start_positions", {"start_positions": torch.tensor([0])}),
        ("tensor_format", {"tensor_format": "bhsd"}),
        ("cu_seqlens", {"t": torch.zeros(5, 3, 8), "tensor_format": "thd"}),
        ("cp_size", {"cp_size": 2}),
    ],
)
def test_a_bad_call_is_named(name, options):
    arguments = {"t": torch.zeros(5, 2, 3, 8), "freqs": torch.zeros(5, 1, 1, 8)}
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=name):
        apply_rotary_pos_emb(**arguments | options)
