import pytest
import torch

from somcaps import ConvDecoder, DenseDecoder, Routed, SOMRouting
from somcaps.functional import mask_capsules, reconstruction_loss

both = pytest.mark.parametrize("kind", [DenseDecoder, ConvDecoder])


@both
@pytest.mark.parametrize("hidden", [(8,), (8, 8, 8)])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 2, 9), (1, 28, 28), (2, 31, 14)])
def test_any_image_shape(kind, hidden, shape):
    images = kind(3, 4, shape, hidden=hidden)(10 * torch.randn(2, 3, 4))
    assert images.shape == (2, *shape)
    assert ((images >= 0) & (images <= 1)).all()
    assert (images[0] != images[1]).all(), "every pixel depends on the capsules"


def test_the_default_dense_decoder_has_the_size_of_sabours():
    decoder = DenseDecoder(10, 16, (1, 28, 28), device="meta")
    assert sum(p.numel() for p in decoder.parameters()) == 161 * 512 + 513 * 1024 + 1025 * 784


@both
def test_it_learns_an_image_for_each_capsule(kind):
    decoder, images = kind(2, 4, (1, 6, 7), hidden=(16, 16)), torch.rand(2, 1, 6, 7).round()
    masked = mask_capsules(torch.ones(2, 2, 4), torch.arange(2))
    optimiser = torch.optim.Adam(decoder.parameters(), 0.01)
    for _ in range(60):
        optimiser.zero_grad()
        reconstruction_loss(decoder(masked), images).backward()
        optimiser.step()
    assert (decoder(masked).round() == images).float().mean() > 0.95


@both
def test_it_takes_routed_but_not_the_shared_map(kind):
    decoder, capsules = kind(3, 4, (1, 5, 5), hidden=(4,)), torch.randn(2, 3, 4)
    assert torch.equal(decoder(Routed(torch.rand(2, 3), capsules)), decoder(capsules))
    with pytest.raises(ValueError, match="capsules='pose'"):
        decoder(SOMRouting.thesis(3, 4)(torch.randn(2, 5, 3, 4)))


@both
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("image_shape", 28),
        ("image_shape", (28, 28)),
        ("image_shape", (1, 0, 2)),
        ("hidden", 8),
        ("hidden", (0,)),
    ],
)
def test_bad_sizes_are_named(kind, name, value):
    with pytest.raises((ValueError, TypeError), match=f"{name} must"):
        kind(3, 4, **{"image_shape": (1, 5, 5), name: value})


def test_only_the_dense_decoder_does_without_hidden_layers():
    assert DenseDecoder(3, 4, (1, 2, 2), hidden=())(torch.randn(5, 3, 4)).shape == (5, 1, 2, 2)
    with pytest.raises(ValueError, match="hidden must"):
        ConvDecoder(3, 4, (1, 2, 2), hidden=())
