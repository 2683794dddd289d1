import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from synthfundus.networks.conditioning import Condition, DenoiserInputs, OrdinalMargins
from synthfundus.networks.dit import DiffusionTransformer, DitArchitecture
from synthfundus.networks.unet import UNet, UNetArchitecture
from synthfundus.networks.vae import Vae, VaeArchitecture
from synthfundus.transforms.augmentation import (
    sample_affine_distortions,
    sample_reorientations,
    warp_images,
)


def build_denoiser(kind, inputs):
    torch.manual_seed(0)
    if kind == "dit":
        config = DitArchitecture(kind="dit", patch_size=2, heads=2, head_dim=8, blocks=1)
        network = DiffusionTransformer(config, inputs, 4)
    else:
        config = UNetArchitecture(widths=[8], blocks=1, attention_levels=0, embedding_dim=8)
        network = UNet(config, inputs)
    for parameter in network.parameters():  # Zero-initialized layers would hide every input.
        parameter.data += 0.1 * torch.randn_like(parameter)
    return network


@given(st.lists(st.floats(-3, 3, width=32), min_size=5, max_size=5))
def test_learned_margins_preserve_grade_order(sqrt_margins):
    margins = OrdinalMargins(5)
    margins.sqrt_margins.data = torch.tensor(sqrt_margins)
    assert (margins(torch.linspace(0, 4, 41)).diff() >= -1e-5).all()


def test_fractional_severity_interpolates_learned_positions():
    margins = OrdinalMargins(5)
    assert margins.compute_positions().tolist() == [0, 1, 2, 3, 4]
    margins.sqrt_margins.data = torch.tensor([1, 0.5, 1, 2, 3])
    assert margins(torch.tensor([0, 0.5, 2, 2.25, 4])).tolist() == [0, 0.125, 1.25, 2.25, 14.25]
    assert margins.compute_margin_penalty().item() == pytest.approx((1 + 4 + 1 + 1 / 4 + 1 / 9) / 5)


@pytest.mark.parametrize("kind", ["unet", "dit"])
@pytest.mark.parametrize("grade_encoding", ["one_hot", "equidistant", "learned"])
@pytest.mark.parametrize("use_acquisition", [False, True])
def test_condition_changes_prediction_unless_dropped(kind, grade_encoding, use_acquisition):
    network = build_denoiser(kind, DenoiserInputs(2, grade_encoding, use_acquisition, 3))
    latents, one, null_structure = torch.randn(1, 2, 4, 4), torch.ones(1), torch.zeros(1, 3)
    condition = Condition(one, one, torch.zeros(1, 4), torch.zeros(1, 2), torch.ones(1, 1, 4, 4))

    def predictions_differ(*changes):
        conditions = (condition._replace(**change) for change in changes)
        return not torch.equal(*(network(latents, one / 2, changed) for changed in conditions))

    dropped = {"grade_mask": 0 * one}
    assert predictions_differ({}, {"severity": 3 * one})
    assert not predictions_differ(dropped, dropped | {"severity": 3 * one})
    assert predictions_differ({}, {"structure": null_structure + 1})
    assert not predictions_differ({}, {"structure": null_structure})
    assert predictions_differ({}, {"appearance": torch.ones(1, 4)}) == use_acquisition


def test_vae_returns_kl_divergence_and_samples_posterior():
    torch.manual_seed(0)
    config = VaeArchitecture(kind="vae", latent_channels=4, widths=[8] * 3, blocks=1, norm_groups=4)
    vae, images = Vae(config), torch.randn(2, 3, 16, 16)
    posterior = vae.inner.encode(images).latent_dist
    assert vae(images, 1)[1].item() == pytest.approx(posterior.kl().mean().item() / 64, rel=1e-4)
    z_scores = (vae.encode(images, sample_posterior=True) - vae.encode(images)) / posterior.std
    assert z_scores.shape == (2, 4, 4, 4)
    assert z_scores.std().item() == pytest.approx(1, abs=0.2)


def test_self_guidance_extrapolates_away_from_shallow_head():
    config = UNetArchitecture(
        widths=[8, 8, 8], blocks=1, attention_levels=0, embedding_dim=8, shallow_head=True
    )
    network, one = UNet(config, DenoiserInputs(1, "equidistant", False, 0)), torch.ones(1)
    network.head.bias.data += 3
    network.shallow_heads[1].bias.data += 1
    inputs = torch.randn(1, 1, 4, 4), one, Condition(one, one, one, one, one)
    assert network.predict_self_guided(*inputs, 0).unique().tolist() == [3]
    assert network.predict_self_guided(*inputs, 0.5).unique().tolist() == [4]


def test_rotated_view_is_conditioned_on_upright_coordinates():
    network = build_denoiser("unet", DenoiserInputs(2, "one_hot", True, 0))
    ones, rotations = torch.ones(40), sample_reorientations(40, 0.6)
    condition = Condition(ones, ones, ones, torch.zeros(40, 2), torch.ones(40, 1, 16, 16))
    transforms = sample_affine_distortions(rotations, 0.5)
    no_latents = torch.zeros(40, 0, 16, 16)
    upright, rotated = (
        network.concat_spatial_conditions(no_latents, condition._replace(transform=transform))[
            :, 1:3
        ]
        for transform in (None, transforms)
    )
    expected = warp_images(upright, transforms, "bilinear")
    assert torch.allclose(rotated[..., 4:12, 4:12], expected[..., 4:12, 4:12], atol=1e-5)
    assert 8 < (rotations == torch.eye(2)).all((1, 2)).sum() < 24
