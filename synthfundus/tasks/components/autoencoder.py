"""Trains an autoencoder to reconstruct crops of photographs or of their masks."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...config.components import AutoencoderConfig, ImageAutoencoderConfig
from ...config.recipe import Recipe
from ...datasets.fundus_dataset import DatasetSplits, sample_balanced_indices
from ...losses.adversarial import balance_gradients, compute_gan_loss, normalize_feature_maps
from ...metrics.segmentation import compute_dice
from ...model.checkpoint import Checkpoint
from ...model.components import load_autoencoder
from ...networks.backbones import BackboneConfig, get_stage_widths
from ...networks.discriminators import AdversarialPair, ImageDiscriminator
from ...networks.layers import to_channels_last
from ...training.task import ValidationResults
from ...transforms.augmentation import sample_crops
from ...transforms.normalization import append_mask_channels, extract_masks
from ..context import TrainingContext
from ..spec import ComponentSpec, TrainingSetup

_CROPS_PER_IMAGE = 4
_VALIDATION_IMAGE_COUNT = 16
# Keeps the discriminator's gradient from dominating gradient clipping.
_GAN_LOSS_SCALE = 0.1
_PIXEL_LOSSES = {"l1": F.l1_loss, "mse": F.mse_loss}


class AutoencoderTask:
    """A pixel loss, a latent penalty and, given a `perceptual_network`, perceptual and GAN losses.

    The network is an `AdversarialPair` of the autoencoder and any discriminator.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        splits: DatasetSplits,
        perceptual_network: nn.Module | None,
        name: str = "autoencoder",
    ) -> None:
        recipe = checkpoint.recipe
        self.config = recipe.get_component(name, AutoencoderConfig)
        self.channels, self.splits = recipe.get_pixel_channels(name), splits
        self.train = splits.train.cache_on_gpu(checkpoint.device_context)
        self.normalization = checkpoint.normalization
        self.device_context = checkpoint.device_context
        self.perceptual_network = perceptual_network
        self.crop_size = min(self.config.crop_size, recipe.size)
        self.crops_per_image = _CROPS_PER_IMAGE if self.crop_size < recipe.size else 1

    def sample_batch(self, batch_size: int) -> Tensor:
        """Return normalized crops (batch, channels, crop_size, crop_size)."""
        train, image_count = self.train, math.ceil(batch_size / self.crops_per_image)
        indices = sample_balanced_indices(train.grades, image_count)
        images = train.get_batch(indices, self.device_context.device)
        inputs = append_mask_channels(self.normalization.normalize(images)[0], images)
        crops = sample_crops(
            inputs[:, self.channels.start : self.channels.stop],
            self.crop_size,
            self.crops_per_image,
        )
        return to_channels_last(crops[:batch_size])

    def compute_loss(self, network: nn.Module, crops: Tensor) -> Tensor:
        """Return the weighted sum of the losses."""
        return network(self._compute_pair_loss, crops)

    def _compute_pair_loss(
        self, autoencoder: nn.Module, discriminator: nn.Module | None, crops: Tensor
    ) -> Tensor:
        config = self.config
        reconstructed, latent_penalty = autoencoder(crops, config.latent_noise)
        loss = config.latent_weight * latent_penalty
        if self.perceptual_network is None or not isinstance(config, ImageAutoencoderConfig):
            return loss + _PIXEL_LOSSES[config.pixel_loss](reconstructed, crops)
        with torch.no_grad():
            target_maps = self._extract_features(crops)
        if discriminator is not None:
            reconstructed, generated = balance_gradients(reconstructed, config.adversarial_weight)
            inputs = normalize_feature_maps(
                [crops, *target_maps], [generated, *self._extract_features(generated)]
            )
            loss = loss + _GAN_LOSS_SCALE * compute_gan_loss(discriminator, *inputs)
        loss = loss + _PIXEL_LOSSES[config.pixel_loss](reconstructed, crops)
        feature_maps = self._extract_features(reconstructed)
        perceptual_loss = _compute_perceptual_loss(feature_maps, target_maps, config.texture_weight)
        return loss + config.perceptual_weight * perceptual_loss

    def _extract_features(self, images: Tensor) -> list[Tensor]:
        assert self.perceptual_network is not None
        feature_maps = self.perceptual_network(self.normalization.to_imagenet_input(images))
        return [features.float() for features in feature_maps]

    def validate(self, network: nn.Module) -> ValidationResults:
        """Return the PSNR of reconstructed photographs, or the Dice score of masks."""
        device = self.device_context.device
        images = next(self.splits.held_out.iter_batches(_VALIDATION_IMAGE_COUNT, device))
        normalized, mean_colors = self.normalization.normalize(images)
        fov_masks = images.get_fov_masks()
        inputs = append_mask_channels(normalized, images)[
            :, self.channels.start : self.channels.stop
        ]
        assert isinstance(network, AdversarialPair)
        with self.device_context.autocast():
            reconstructed, _ = network.generator(inputs, 0.0)
        if self.channels.start:
            masks, targets = (extract_masks(x, fov_masks) for x in (reconstructed, inputs))
            # Pooled over the batch, because many images have no lesions.
            return {
                "dice": float(compute_dice(masks.flatten(0, 1)[None], targets.flatten(0, 1)[None]))
            }
        pixels = self.normalization.denormalize(reconstructed, mean_colors, fov_masks)
        mean_square = (pixels.float() - images.pixels).square().sum() / (3 * fov_masks.sum())
        return {"psnr_db": float(10 * torch.log10(255**2 / mean_square))}


def _compute_perceptual_loss(
    feature_maps: list[Tensor], target_maps: list[Tensor], texture_weight: float
) -> Tensor:
    """Compare feature maps and their spatial standard deviations.

    Matching the maps alone rewards dropping any texture that cannot be located exactly.
    """
    errors = []
    for features, target in zip(feature_maps, target_maps, strict=True):
        std, target_std = _compute_spatial_std(features), _compute_spatial_std(target)
        error = F.mse_loss(features, target) + texture_weight * F.mse_loss(std, target_std)
        errors.append(error / target_std.square().mean())
    return torch.stack(errors).mean()


def _compute_spatial_std(maps: Tensor) -> Tensor:
    return ((maps - maps.mean((2, 3), keepdim=True)).square().mean((2, 3)) + 1e-4).sqrt()


def _list_backbones(recipe: Recipe) -> list[BackboneConfig]:
    config = recipe.get_component("autoencoder", ImageAutoencoderConfig)
    return [config.perceptual] if recipe.pretrained and config.perceptual_weight else []


def _build_setup(context: TrainingContext, name: str, _deadline: float) -> TrainingSetup:
    network = load_autoencoder(context.checkpoint, name)
    backbones = _list_backbones(context.recipe) if name == "autoencoder" else []
    perceptual_network = context.load_pretrained_backbone(backbones[0]) if backbones else None
    splits = context.splits if name == "autoencoder" else context.load_labelled_splits()
    task = AutoencoderTask(context.checkpoint, splits, perceptual_network, name)
    config, discriminator = context.recipe.autoencoder, None
    if perceptual_network is not None and config and config.adversarial_weight:
        stage_widths = get_stage_widths(perceptual_network)
        discriminator = ImageDiscriminator(stage_widths, config.discriminator_width)
    pair = context.device_context.prepare_for_inference(AdversarialPair(network, discriminator))
    return TrainingSetup(pair, task, saved_network=network)


# Fine-tuning keeps these, because the base model's denoiser depends on their latent space.
_SEGMENTERS = ("segmenter", "lesion_segmenter")
SPECS = [
    ComponentSpec(
        "autoencoder", _build_setup, uses_mask_labels=False, list_backbones=_list_backbones
    ),
    ComponentSpec("mask_autoencoder", _build_setup, _SEGMENTERS),
    ComponentSpec("lesion_autoencoder", _build_setup, _SEGMENTERS),
]
