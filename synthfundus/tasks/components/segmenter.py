"""Trains a segmenter on heavily augmented crops of annotated photographs."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...config.components import SegmenterConfig
from ...datasets.fundus_dataset import FundusDataset
from ...metrics.segmentation import compute_dice
from ...model.components import load_segmenter
from ...model.mask_prediction import MaskPredictor
from ...runtime.device import DeviceContext, to_device
from ...training.task import ValidationResults
from ...transforms.augmentation import (
    add_central_reflex,
    add_sensor_noise,
    jitter_colors,
    sample_crop_transforms,
    warp_images,
)
from ...transforms.contrast import normalize_contrast
from ..context import TrainingContext
from ..spec import ComponentSpec, TrainingSetup

_CROPS_PER_IMAGE = 4
_VALIDATION_IMAGE_COUNT, _VALIDATION_BATCH_SIZE = 16, 4


class SegmenterTask:
    """Cross-entropy and Dice loss. Each of `datasets` fills an equal fraction of every batch.

    Attributes:
        epoch_size: The number of crops that would tile all images.
    """

    def __init__(
        self,
        config: SegmenterConfig,
        device_context: DeviceContext,
        datasets: Sequence[FundusDataset],
        held_out: FundusDataset | None = None,
    ) -> None:
        self.config, self.device_context = config, device_context
        self.datasets, self.held_out = [x.cache_on_gpu(device_context) for x in datasets], held_out
        resolution = datasets[0].resolution
        self.crop_size = min(config.crop_size, resolution)
        self.crops_per_image = _CROPS_PER_IMAGE if self.crop_size < resolution else 1
        self.epoch_size = sum(map(len, datasets)) * round((resolution / self.crop_size) ** 2)

    def sample_batch(self, batch_size: int) -> Tensor:
        """Return crops (batch, channels, size, size): normalized RGB, masks and FOV mask."""
        image_count = math.ceil(batch_size / self.crops_per_image / len(self.datasets))
        crops = self.combine_crops([self._sample_crops(x, image_count) for x in self.datasets])
        crops = crops[to_device(torch.randperm(len(crops))[:batch_size], crops.device)]
        gains = to_device(self.config.augmentation.sample_contrast_gains(batch_size), crops.device)
        crops[:, :3] = add_sensor_noise(crops[:, :3] * gains, self.config.max_noise_std)
        return crops

    def combine_crops(self, crops_by_dataset: list[Tensor]) -> Tensor:
        """Return the crops that a batch is sampled from."""
        crops, probability = torch.cat(crops_by_dataset), self.config.reflex_probability
        if probability:
            crops[:, :3] = add_central_reflex(crops[:, :3], crops[:, 3:4], probability)
        return crops

    def _sample_crops(self, dataset: FundusDataset, image_count: int) -> Tensor:
        config, uniform = self.config, float(torch.rand(()))
        indices = torch.randint(len(dataset), (image_count,))
        device, half = self.device_context.device, dataset.resolution // 2
        images = dataset.get_batch(indices, device)
        masks = images.list_masks()
        if uniform < config.downscale_probability:
            images = dataset.get_resampled_batch(indices, device, half).with_masks_of(images)
            masks = images.list_masks()
        elif uniform < config.downscale_probability + config.resample_probability:
            images = dataset.get_resampled_batch(indices, device, half, dataset.resolution)
        normalized, _ = normalize_contrast(jitter_colors(images, config.augmentation.color_jitter))
        channels = torch.cat([normalized, *masks, images.get_fov_masks()], 1)
        crop_fraction = min(self.crop_size / images.resolution, 1)
        crops = []
        for _ in range(self.crops_per_image):
            transforms = config.augmentation.sample_transforms(image_count)
            transforms = sample_crop_transforms(transforms, crop_fraction)
            crops.append(warp_images(channels, transforms, "bilinear", "zeros", self.crop_size))
        return torch.cat(crops)

    def compute_loss(self, network: nn.Module, crops: Tensor) -> Tensor:
        """Return the weighted sum of both losses within the field of view."""
        inputs, masks, fov_masks = crops.tensor_split([3, -1], 1)
        logits, fov_masks = network(inputs), fov_masks.expand_as(masks)
        errors = F.binary_cross_entropy_with_logits(logits, masks, fov_masks, reduction="sum")
        probabilities, dims = logits.sigmoid() * fov_masks, (0, 2, 3)
        dice = 2 * (probabilities * masks).sum(dims) / ((probabilities + masks).sum(dims) + 1)
        return errors / fov_masks.sum().clamp(min=1) + self.config.dice_weight * (1 - dice.mean())

    def validate(self, network: nn.Module) -> ValidationResults:
        """Return the Dice score. A sample sheet would put real photographs in the model's logs."""
        if self.held_out is None:
            return {}
        predictor = MaskPredictor(network, self.device_context)
        dataset = self.held_out.select_first(_VALIDATION_IMAGE_COUNT)
        scores = [
            compute_dice((predictor(images) > 0.5).float(), torch.cat(images.list_masks(), 1))
            for images in dataset.iter_batches(_VALIDATION_BATCH_SIZE, self.device_context.device)
        ]
        return {"dice": float(torch.cat(scores).mean())}


def _build_setup(context: TrainingContext, name: str, _deadline: float) -> TrainingSetup:
    pairs, config = context.pair_dataset, context.recipe.get_component(name, SegmenterConfig)
    annotations = pairs.load_masks(None, context.device_context.device)
    train, held_out = context.load_pair_splits(pairs.is_annotated, annotations)
    task = SegmenterTask(config, context.device_context, [train], held_out)
    return TrainingSetup(load_segmenter(context.checkpoint), task, task.epoch_size)


SPECS = [ComponentSpec("segmenter", _build_setup, uses_mask_labels=False)]
