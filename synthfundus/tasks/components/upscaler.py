"""Trains a super-resolution network for photographs, vessel masks or both."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...config.components import UpscalerConfig
from ...config.recipe import Recipe
from ...datasets.fundus_dataset import DatasetSplits
from ...losses.adversarial import compute_relativistic_gan_losses
from ...losses.reconstruction import compute_psnr, compute_ssim
from ...metrics.segmentation import compute_dice
from ...model.checkpoint import Checkpoint
from ...model.components import load_upscaler
from ...model.super_resolution import to_padded_channels
from ...networks.backbones import BackboneConfig
from ...networks.discriminators import AdversarialPair
from ...networks.patch_discriminator import PatchDiscriminator
from ...storage.tensor_io import TensorDict, concatenate_batches
from ...training.task import ValidationResults
from ...transforms.augmentation import sample_crops
from ...transforms.batch import ImageBatch
from ...transforms.normalization import NORMALIZATIONS, to_raw_channels
from ..context import TrainingContext
from ..spec import ComponentSpec, TrainingSetup

# Super-resolution is local, so more photographs cost disk space and add little.
MAX_HIGH_RESOLUTION_IMAGES = 4000
_CROPS_PER_IMAGE = 4
_VALIDATION_IMAGE_COUNT = 48
# Metrics exclude this fraction of the width at the rim, where plain resampling fails trivially.
_RIM_FRACTION = 1 / 32


class UpscalerTask:
    """Reconstruction losses and, with a discriminator, ESRGAN's loss for an `AdversarialPair`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        splits: DatasetSplits,
        perceptual_network: nn.Module | None,
    ) -> None:
        recipe = checkpoint.recipe
        self.config = recipe.get_component(name, UpscalerConfig)
        self.channels, self.input_resolution = recipe.get_pixel_channels(name), recipe.size
        self.device_context, self.splits = checkpoint.device_context, splits
        self.perceptual_network = perceptual_network
        self.scale = splits.train.resolution // recipe.size
        self.crop_size = min(self.config.crop_size, splits.train.resolution)

    def sample_batch(self, batch_size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return low-resolution crops, their high-resolution targets, and the targets' FOVs."""
        train, scale, channel_count = self.splits.train, self.scale, len(self.channels)
        indices = torch.randint(len(train), (math.ceil(batch_size / _CROPS_PER_IMAGE),))
        images = train.get_batch(indices, self.device_context.device)
        downsampled = train.get_resampled_batch(
            indices, images.pixels.device, self.input_resolution
        )
        downsampled = downsampled.with_vessel_masks(images.require_vessel_masks())
        inputs = to_padded_channels(downsampled)[:, self.channels.start : self.channels.stop]
        # Nearest-neighbor upsampling aligns the inputs, so that one crop covers all three.
        layers = [
            F.interpolate(inputs, scale_factor=scale),
            to_raw_channels(images)[:, self.channels.start : self.channels.stop],
            images.get_fov_masks(),
        ]
        crops = sample_crops(torch.cat(layers, 1), self.crop_size, _CROPS_PER_IMAGE, scale)
        inputs, targets, fov_masks = crops[:batch_size].split([channel_count, channel_count, 1], 1)
        return inputs[..., ::scale, ::scale], targets, fov_masks

    def compute_loss(self, network: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        """Return the sum of the upscaler's weighted losses and the discriminator's loss."""
        (inputs, targets, fov_masks), config = batch, self.config
        real = targets[:, :3]
        outputs, generator_loss, discriminator_loss = network(run_adversarial_pair, inputs, real)
        generated = _select_visible_channels(outputs)
        if config.discriminator is None:  # Pixels outside the field of view are masked anyway.
            generated = generated.where(fov_masks > 0, real)
        loss = config.pixel_weight * F.l1_loss(generated, real)
        if config.ssim_weight:
            ssim = compute_ssim((generated + 1) / 2, (real + 1) / 2, fov_masks)
            loss = loss + config.ssim_weight * (1 - ssim.mean())
        if self.channels.stop > 3:
            loss = loss + config.mask_weight * F.binary_cross_entropy_with_logits(
                outputs[:, -1:], (targets[:, -1:] + 1) / 2, fov_masks
            )
        if self.perceptual_network is not None:
            features, target_features = (
                self.perceptual_network(NORMALIZATIONS["raw"].to_imagenet_input(x))[-1].float()
                for x in (generated, real)
            )
            loss = loss + config.perceptual_weight * F.mse_loss(features, target_features)
        return loss + config.adversarial_weight * generator_loss + discriminator_loss

    def validate(self, network: nn.Module) -> ValidationResults:
        """Return PSNR, SSIM and Dice for the upscaler and for plain resampling."""
        assert isinstance(network, AdversarialPair)
        dataset = self.splits.held_out.select_first(_VALIDATION_IMAGE_COUNT)
        batches = dataset.iter_batches(1, self.device_context.device)
        scores = concatenate_batches([self._score(network.generator, x) for x in batches])
        return {name: float(values.mean()) for name, values in scores.items()}

    def _score(self, upscaler: nn.Module, images: ImageBatch) -> TensorDict:
        scores: TensorDict = {}
        downsampled = images.resize(self.input_resolution)
        with self.device_context.autocast():
            outputs = upscaler(
                to_padded_channels(downsampled)[:, self.channels.start : self.channels.stop]
            )
        resampled, fov_masks = downsampled.resize(images.resolution), images.get_fov_masks()
        if self.channels.start == 0:
            margin = round(_RIM_FRACTION * images.resolution)
            interior = F.avg_pool2d(F.pad(fov_masks, [margin] * 4), (1, 2 * margin + 1), 1)
            interior = (F.avg_pool2d(interior, (2 * margin + 1, 1), 1) > 0.9999).float()
            upscaled = NORMALIZATIONS["raw"].denormalize(outputs[:, :3], outputs, fov_masks)
            real = images.pixels.permute(0, 3, 1, 2) / 255
            for prefix, pixels in (("", upscaled), ("lanczos_", resampled.pixels)):
                candidate = pixels.permute(0, 3, 1, 2) / 255
                scores[f"{prefix}psnr_db"] = compute_psnr(candidate, real, interior)
                scores[f"{prefix}ssim"] = compute_ssim(candidate, real, interior)
        if self.channels.stop > 3:
            for prefix, masks in (
                ("", outputs[:, -1:] * fov_masks > 0),
                ("resampled_", resampled.require_vessel_masks() > 0.5),
            ):
                scores[f"{prefix}dice"] = compute_dice(masks.float(), images.require_vessel_masks())
        return scores


def run_adversarial_pair(
    upscaler: nn.Module, discriminator: nn.Module | None, inputs: Tensor, real: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the upscaler's outputs, its adversarial loss and the discriminator's loss."""
    outputs = upscaler(inputs)
    if discriminator is None:
        return outputs, outputs.new_zeros(()), outputs.new_zeros(())
    generated = _select_visible_channels(outputs)
    return outputs, *compute_relativistic_gan_losses(discriminator, real, generated)


def _select_visible_channels(outputs: Tensor) -> Tensor:
    """Return the RGB channels or, for a mask upscaler, the mask; both in [-1, 1]."""
    return outputs[:, :3] if outputs.shape[1] > 1 else 2 * outputs.sigmoid() - 1


def _list_backbones(recipe: Recipe, name: str = "upscaler") -> list[BackboneConfig]:
    backbone = recipe.get_component(name, UpscalerConfig).perceptual
    return [backbone] if recipe.pretrained and backbone else []


def _build_setup(context: TrainingContext, name: str, _deadline: float) -> TrainingSetup:
    is_eligible = context.pair_dataset.is_high_resolution
    row_mask = is_eligible & (is_eligible.cumsum(0) <= MAX_HIGH_RESOLUTION_IMAGES)
    splits = context.load_pair_splits(row_mask, context.vessel_masks)
    backbones = _list_backbones(context.recipe, name)
    perceptual_network = context.load_pretrained_backbone(backbones[0]) if backbones else None
    task, discriminator = UpscalerTask(context.checkpoint, name, splits, perceptual_network), None
    if task.config.discriminator:
        discriminator = PatchDiscriminator(task.config.discriminator, min(len(task.channels), 3))
    upscaler = load_upscaler(context.checkpoint, name)
    pair = context.device_context.prepare_for_inference(AdversarialPair(upscaler, discriminator))
    return TrainingSetup(pair, task, len(splits.train), saved_network=upscaler)


SPECS = [
    ComponentSpec("upscaler", _build_setup, ("segmenter",), list_backbones=_list_backbones),
    ComponentSpec("mask_upscaler", _build_setup, ("segmenter",)),
]
