from pathlib import Path

import datasets
import diffusers
import pytest
import torch
from PIL import Image
from procedural_fundus import render_fundus, render_vessel_mask

from synthfundus import UserError, counterfactual, evaluate, filter, generate, publish, train
from synthfundus.diffusion.noise import sample_seeded_noise
from synthfundus.diffusion.objectives import CosineDDPM
from synthfundus.diffusion.sampling import sample_latents
from synthfundus.generation.planning import allocate_splits
from synthfundus.model.checkpoint import Checkpoint
from synthfundus.model.components import load_denoiser, load_upscaler
from synthfundus.networks.locality_attention import LocalityBlock
from synthfundus.runtime.device import DeviceContext
from synthfundus.storage.recipe_files import load_recipe

RECIPE = load_recipe("paper-retree")
COMPONENT_NAMES = ["segmenter", "upscaler", "mask_upscaler", "mask_denoiser", "denoiser"]
COMPONENT_NAMES += ["image_critic", "mask_critic"]


@pytest.mark.slow
def test_shrunk_recipe_runs_from_training_to_a_loaded_dataset(pair_data, photos, tmp_path):
    assert list(train(pair_data, recipe="paper-retree", shrink=True)["parts"]) == COMPONENT_NAMES
    generated = generate(pairs=True)["path"]
    exported = publish(format="webdataset", dry_run=True)["path"]
    for directory, column in ((generated, "mask"), (exported, "mask.png")):
        loaded = datasets.load_dataset(directory, cache_dir=tmp_path / "cache")
        assert loaded.num_rows == {"train": 144, "validation": 1, "test": 5}
        assert not {"label", "cls", "severity"} & {*loaded["test"].features}
        assert loaded["test"][0][column].size == (128, 128)

    loaded = datasets.load_dataset(generated, cache_dir=tmp_path / "cache")
    assert len({seed for split in loaded.values() for seed in split["seed"]}) == 150
    report = evaluate(real=pair_data, extractor="untrained")
    assert report["realism"]["all"]["kid"]["value"] > 0
    assert "Predicted grade" not in Path(report["path"], "report.html").read_text()
    filtered = datasets.load_dataset(filter()["path"], cache_dir=tmp_path / "cache")
    assert "test" in filtered
    assert all({*filtered[split]["seed"]} <= {*loaded[split]["seed"]} for split in filtered)
    for use_grade in (lambda: generate(stage=3), lambda: counterfactual(photos / "0/0_left.jpg")):
        with pytest.raises(UserError, match="not conditioned on grades"):
            use_grade()


@pytest.mark.slow
def test_critics_reject_pairs_below_their_threshold(pair_sources):
    """Barely trained critics predict about 0.5 for every input. Ungraded pairs suffice to train."""
    threshold = RECIPE.mask_critic.threshold
    settings = {"segmenter.schedule.steps": 2, "mask_critic.threshold": threshold}
    result = train(*pair_sources, recipe="paper-retree", shrink=True, settings=settings)
    assert result["pairs"]["thresholds"]["mask_critic"] == pytest.approx(1 - 0.8)
    with pytest.raises(UserError, match=r"mask_critic.? filter rejected 1[56]0"):
        generate(pairs=True, n=32)
    assert generate(pairs=True, n=2, no_filter=True)["counts"] == [2]


def test_recipe_requires_masks(data):
    with pytest.raises(UserError, match="needs vessel masks"):
        train(data, recipe="paper-retree", shrink=True)


def test_full_recipe_has_the_published_sizes(tmp_path):
    checkpoint = Checkpoint(tmp_path, RECIPE, DeviceContext(torch.device("meta"), torch.float32))
    with torch.device("meta"):
        networks = [load_denoiser(checkpoint, name) for name in ("denoiser", "mask_denoiser")]
        networks.append(load_upscaler(checkpoint, "upscaler"))
    millions = [sum(x.numel() for x in network.parameters()) / 1e6 for network in networks]
    assert millions == pytest.approx([249, 249, 16.7], rel=0.005)
    assert [*allocate_splits(30_000, RECIPE.pairs.splits).values()] == [28_800, 200, 1_000]


def test_locality_attention_masks_the_diagonal():
    block, tokens = LocalityBlock(8, 4), torch.randn(1, 2, 8)
    values = block.project(tokens).chunk(3, 2)[2]
    assert torch.allclose(block.compute_attention(tokens), values.flip(1), atol=1e-6)
    block.compute_attention(torch.randn(1, 5, 8)).square().sum().backward()
    assert block.log_scale.grad != 0


def test_ancestral_sampling_with_the_cosine_schedule_recovers_a_gaussian():
    objective, std = CosineDDPM(), 0.2
    reference = diffusers.DDPMScheduler(beta_schedule="squaredcos_cap_v2")
    assert torch.allclose(objective.betas, reference.betas, atol=1e-6)

    def predict_optimal_noise(noisy, time):
        alpha = reference.alphas_cumprod[round(1000 * time)]
        return (1 - alpha).sqrt() * noisy / (alpha * std**2 + 1 - alpha)

    noise = sample_seeded_noise([1, 2], (1, 48, 48))
    batch, single = (
        sample_latents(predict_optimal_noise, objective, RECIPE.sampling, x)
        for x in (noise, noise[1:])
    )
    assert float(batch.std()) == pytest.approx(std, rel=0.05)
    assert torch.allclose(batch[1:], single, atol=1e-5)


@pytest.mark.full_size
def test_each_full_network_takes_an_optimizer_step(tmp_path, weight_updates):
    (tmp_path / "pairs").mkdir()
    for seed in range(20):
        render_fundus(seed, size=560).save(tmp_path / f"pairs/{seed}.png")
        Image.fromarray(render_vessel_mask(seed, 560)).save(tmp_path / f"pairs/{seed}_mask.png")
    # Zero-initialized layers block the gradient for up to two steps.
    settings = {f"{name}.schedule": {"steps": 3, "batch_size": 2} for name in COMPONENT_NAMES}
    settings |= {"image_critic.sample_count": 4, "mask_critic.sample_count": 4, "sampling.steps": 2}
    train(tmp_path / "pairs", recipe="paper-retree", settings=settings)
    assert len(weight_updates) == 3 * len(COMPONENT_NAMES)
    assert all(sum(updated) > 0.9 * len(updated) for updated in weight_updates[2::3])
