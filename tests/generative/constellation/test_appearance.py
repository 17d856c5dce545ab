import pytest
import torch

from somcaps.generative import ConstellationModel, PartAppearance, sample_constellations, segmentation_metrics

from .helpers import GUIDED, RANDOM, SQUARE, TRIANGLE, name


def with_features(num_scenes, sigma, mean_scale):
    generator = torch.Generator().manual_seed(0)
    scenes = sample_constellations(num_scenes, sigma=sigma, seed=0)
    means = mean_scale * torch.randn(11, 6, generator=generator)
    loadings = torch.randn(11, 6, 2, generator=generator)
    if mean_scale == 0:
        loadings = loadings[:1].expand(11, 6, 2)
    latents = torch.randn(num_scenes, 3, 2, generator=generator)
    own = latents[torch.arange(num_scenes)[:, None], scenes.objects]
    features = means[scenes.parts] + (loadings[scenes.parts] @ own[..., None])[..., 0]
    features = features + 0.1 * torch.randn(features.shape, generator=generator)
    appearance = PartAppearance(means.split([4, 3, 4]), loadings.split([4, 3, 4]), noise=0.1)
    model = ConstellationModel(scenes.templates, appearance=appearance)
    return model, scenes, features.masked_fill(~scenes.mask[..., None], torch.nan), latents


@pytest.mark.parametrize("options", GUIDED, ids=name)
def test_features_name_the_parts_and_reveal_the_latents(options):
    model, scenes, features, latents = with_features(20, 0.1, mean_scale=1)
    result = model.infer(scenes.points, scenes.mask, features=features, **options)
    assert torch.equal(result.responsibilities.argmax(-1)[scenes.mask], scenes.parts[scenes.mask])
    present = result.presence > 0
    torch.testing.assert_close(result.latents[present], latents[present], atol=0.12, rtol=0)
    assert not result.latents[~present].any()


def test_features_guide_a_random_start():
    model, scenes, features, _ = with_features(10, 0.1, mean_scale=3)
    result = model.infer(scenes.points, scenes.mask, features=features, **RANDOM[0])
    assert (result.objects == scenes.objects)[scenes.mask].float().mean() > 0.9


def test_the_shared_latent_alone_helps_to_group_points():
    model, scenes, features, _ = with_features(100, 0.25, mean_scale=0)
    plain, helped = (model.infer(scenes.points, scenes.mask, features=f) for f in (None, features))
    assert plain.latents is None
    before, after = (segmentation_metrics(r.objects, scenes.objects, scenes.mask) for r in (plain, helped))
    assert after["scene_accuracy"].mean() > max(0.95, before["scene_accuracy"].mean() + 0.05)


def test_features_vouch_for_objects_too_rough_to_trust_by_their_shape():
    model, scenes, features, _ = with_features(30, 0.4, mean_scale=1)
    found = model.infer(scenes.points, scenes.mask, features=features).objects
    assert (found == scenes.objects).all(1).sum() >= 25  # 22 if only their shape counted


def test_bad_features():
    model, scenes, features, _ = with_features(4, 0.1, mean_scale=1)
    with pytest.raises(ValueError, match="features must be finite"):
        model.infer(scenes.points, features=features)
    with pytest.raises(ValueError, match=r"features must have shape \(4, 11, 6\)"):
        model.infer(scenes.points, scenes.mask, features=features[..., :5])
    with pytest.raises(ValueError, match="appearance must have the templates' sizes"):
        ConstellationModel([SQUARE, TRIANGLE], appearance=model.appearance)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"noise": 0.0}, "noise must be above 0"),
        ({"noise": torch.tensor([1.0, -1.0])}, "noise must be above 0"),
        ({"noise": torch.ones(3)}, "noise must have shape"),
        ({"loadings": [torch.ones(4, 2, 1)]}, r"loadings\[0\] must have shape \(3, 2, 1\)"),
        ({"loadings": [torch.ones(3, 2, 1)] * 2}, "loadings must have 1 entries"),
    ],
)
def test_bad_appearance(change, message):
    with pytest.raises(ValueError, match=message):
        PartAppearance(
            **{"means": [torch.ones(3, 2)], "loadings": [torch.ones(3, 2, 1)], "noise": 1.0, **change}
        )
