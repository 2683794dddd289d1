import torch

from synthfundus.datasets.prepared import PreparedDataset
from synthfundus.model.checkpoint import Checkpoint, read_model
from synthfundus.model.generator import ImageGenerator
from synthfundus.networks.backbones import build_backbone
from synthfundus.networks.discriminators import AdversarialPair
from synthfundus.runtime.device import select_device
from synthfundus.tasks.components.autoencoder import AutoencoderTask
from synthfundus.tasks.components.denoiser import DenoiserTask, LatentDataset
from synthfundus.tasks.latents import build_cached_sampler


def test_perceptual_loss_is_zero_only_for_an_exact_reconstruction(model, data, tmp_path):
    checkpoint = Checkpoint(model, read_model(model)[0], select_device("fp32"))
    splits = PreparedDataset.open(data).load_splits(64, tmp_path)
    backbone = build_backbone(checkpoint.recipe.autoencoder.perceptual)
    checkpoint.device_context.prepare_for_inference(backbone)
    plain, perceptual = (AutoencoderTask(checkpoint, splits, x) for x in (None, backbone))
    crops = plain.sample_batch(16)

    def compute_loss(task, scale):
        return task.compute_loss(AdversarialPair(lambda x, _: (scale * x, 0), None), crops)

    assert compute_loss(perceptual, 1) == 0
    assert compute_loss(perceptual, 0.5) > compute_loss(plain, 0.5) > 0


def test_autoencoder_beats_the_mean_color(model, data, tmp_path):
    recipe, manifest = read_model(model)
    splits = PreparedDataset.open(data).load_splits(64, tmp_path)
    task = AutoencoderTask(Checkpoint(model, recipe, select_device()), splits, None)
    baseline = task.validate(AdversarialPair(lambda x, _: (0 * x, None), None))["psnr_db"]
    assert manifest.components["autoencoder"].validation_metrics["psnr_db"] > baseline + 1


def test_grade_dropout_has_the_configured_rate_and_hides_the_severity(model):
    torch.manual_seed(0)
    recipe = read_model(model)[0]
    generator = ImageGenerator.from_checkpoint(Checkpoint(model, recipe, select_device("fp32")))
    view = {
        "latents": torch.randn(5, 4, 8, 8),
        "fov_masks": torch.ones(5, 1, 8, 8),
        "disc_positions": torch.zeros(5, 2),
    }
    sampler = build_cached_sampler([view], select_device())
    dataset = LatentDataset(
        torch.arange(5), torch.zeros(5, 4), torch.zeros(5, 3), sampler, torch.ones(5, 3)
    )
    latents, condition = DenoiserTask(generator, dataset, dataset).sample_batch(2000)
    assert abs(1 - condition.grade_mask.mean() - recipe.denoiser.grade_dropout) < 0.03
    has_structure = condition.structure.any(1)
    for has_grade in (0, 1):  # Structure dropout is independent of grade dropout.
        assert abs(has_structure[condition.grade_mask == has_grade].float().mean() - 0.9) < 0.04
    condition = condition._replace(structure=None)
    shifted = condition._replace(severity=condition.severity + 1)
    times = torch.full_like(condition.severity, 0.5)
    first, second = (generator.denoiser(latents, times, x) for x in (condition, shifted))
    assert torch.equal((first != second).flatten(1).any(1), condition.grade_mask.bool())
