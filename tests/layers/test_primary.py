import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from somcaps import PrimaryCaps, PrimaryCaps1d, PrimaryCaps3d
from tests.contract.support import assert_near
from tests.references.norms import normalized


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=25)
@given(size=pairs(4, 7), kernel=pairs(1, 4), stride=pairs(1, 3), padding=pairs(0, 1))
def test_a_capsule_is_the_channels_of_one_position(size, kernel, stride, padding):
    layer = PrimaryCaps(2, 3, 4, kernel, stride, padding, dtype=torch.float64)
    features = torch.randn(1, 2, *size, dtype=torch.float64)
    maps = torch.conv2d(features, layer.conv.weight, layer.conv.bias, stride, padding)[0]
    expected = [
        normalized(maps[4 * kind : 4 * kind + 4, row, column], "squash")
        for row in range(maps.shape[1])
        for column in range(maps.shape[2])
        for kind in range(3)
    ]
    assert_near(layer(features)[0], torch.stack(expected))
    assert layer.grid_size(*size) == maps.shape[1:]
    assert layer.num_children(*size) == len(expected)


def test_mistakes_name_the_size_expected_and_the_size_received():
    layer = PrimaryCaps(2, 3, 4, (5, 3))
    with pytest.raises(ValueError, match=r"\(batch, 2, height, width\), got \(1, 3, 8, 8\)"):
        layer(torch.zeros(1, 3, 8, 8))
    with pytest.raises(ValueError, match=r"kernel_size=\(5, 3\).*got height 4 and width 8"):
        layer(torch.zeros(1, 2, 4, 8))
    with pytest.raises(ValueError, match="got height 8 and width 2"):
        layer.num_children(8, 2)
    with pytest.raises(ValueError, match=r"kernel_size must be an integer or a \(height, width\) pair"):
        PrimaryCaps(2, 3, 4, (1, 2, 3))
    with pytest.raises(TypeError, match="padding must be an integer, got 'same'"):
        PrimaryCaps(2, 3, 4, 3, padding="same")


@pytest.mark.parametrize(
    ("cls", "size", "options"),
    [(PrimaryCaps1d, (7,), {}), (PrimaryCaps, (5, 7), {"flatten": False}), (PrimaryCaps3d, (4, 5, 7), {})],
)
def test_a_grid_holds_each_positions_channels_in_its_place(cls, size, options):
    layer = cls(2, 3, 4, 3, 2, 1, dtype=torch.float64, **options)
    features = torch.randn(2, 2, *size, dtype=torch.float64)
    grid, maps = layer(features), layer.conv(features)
    assert grid.shape == (2, *layer.grid_size(*size), 3, 4)
    for position in itertools.product(*map(range, maps.shape[2:])):
        assert_near(grid[(1, *position, 2)], normalized(maps[(1, slice(8, 12), *position)], "squash"))
