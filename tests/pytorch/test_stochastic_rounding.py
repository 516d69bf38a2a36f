import pytest
import torch

from transformer_engine.common.spec import NVFP4
from transformer_engine.pytorch import quant
from transformer_engine.pytorch.quant.comparison import relative_error
from transformer_engine.pytorch.quant.reference import elements, layouts

SPEC = NVFP4._replace(stochastic=True)
GRID = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def round_many(implementation, value, seed=1):
    """Draws of `value` from both copies. A 6 in every block and one 2688 make the scale 1."""
    backend, device = implementation
    x = torch.full((512, 512), float(value))
    x[::16], x[:, ::16], x[0, 0] = 6, 6, 2688
    row, col = backend.quantize(x.to(device), SPEC, True, True, torch.tensor([seed], device=device))
    free = (torch.arange(512) % 16 != 0) & (torch.arange(512) >= 16)
    rows, cols = (elements.decode(layouts.load(copy)[0].cpu(), "e2m1") for copy in (row, col))
    return rows[free][:, free], cols.T[free][:, free]


@pytest.mark.parametrize("value", [0.01, 0.2, -0.7, 1.25, 1.9, -2.3, 3.5, 4.1, -5.9])
def test_a_neighbour_is_drawn_with_the_right_probability(implementation, value):
    low = max(g for g in GRID if g <= abs(value))
    high = GRID[GRID.index(low) + 1]
    for draws in round_many(implementation, value):
        assert set(draws.abs().unique().tolist()) == {low, high}
        assert (draws.signbit() == (value < 0)).all()
        expected = (abs(value) - low) / (high - low)
        noise = 4 * (expected * (1 - expected) / draws.numel()) ** 0.5
        assert abs((draws.abs() == high).float().mean() - expected) < 1 / 256 + noise


@pytest.mark.parametrize("value", [*GRID, -3, 6.1])
def test_grid_values_stay_and_larger_ones_clip(implementation, value):
    for draws in round_many(implementation, value):
        assert (draws == min(value, 6)).all()


def test_draws_are_independent(implementation):
    rows, cols = round_many(implementation, 2.5)
    other_seed, _ = round_many(implementation, 2.5, seed=2)
    pairs = [(rows, cols), (rows, cols.T), (rows, other_seed)]
    pairs += [(rows, rows.roll(shift, dim)) for shift in (1, 2, 4, 8, 15, 120) for dim in (0, 1)]
    for a, b in pairs:
        correlation = torch.corrcoef(torch.stack((a.flatten(), b.flatten())))[0, 1]
        assert abs(correlation) < 4 / a.numel() ** 0.5


def test_calls_differ_and_repeat_under_a_seed(device):
    x = torch.randn(64, 64, device=device)
    torch.manual_seed(3)
    first, second = (quant.quantize(x, SPEC).row for _ in range(2))
    torch.manual_seed(3)
    assert torch.equal(quant.quantize(x, SPEC).row.data, first.data)
    assert not torch.equal(second.data, first.data)
    nearest = quant.quantize(x, NVFP4).row
    assert torch.equal(first.scale, nearest.scale) and torch.equal(first.amax, nearest.amax)


def test_the_mean_of_many_draws_beats_nearest(device):
    x = torch.randn(256, 256, device=device)
    draws = [quant.dequantize(quant.quantize(x, SPEC).row, x.dtype) for _ in range(64)]
    assert relative_error(torch.stack(draws).mean(0), x) == pytest.approx(0.020, abs=0.002)
