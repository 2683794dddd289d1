"""Trains a segmenter to mark every optic disc in photographs edited to have zero, one or two.

The labels come from `locate_optic_discs`, which always returns exactly one position.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...datasets.fundus_dataset import DatasetSplits, FundusDataset, sample_balanced_indices
from ...filters.anatomy import DISC_RESOLUTION, compute_disc_score, downsample_for_disc_finder
from ...model.components import load_segmenter
from ...runtime.device import DeviceContext, to_device
from ...training.task import ValidationResults
from ...transforms.acquisition import locate_optic_discs
from ...transforms.augmentation import AugmentationConfig, warp_images, warp_points
from ...transforms.contrast import normalize_contrast
from ...transforms.pair_corruptions import (
    compute_distance_maps,
    copy_patches,
    sample_distant_points,
)
from ..context import MAX_REFERENCE_IMAGES, MAX_VALIDATION_IMAGES, TrainingContext
from ..spec import ComponentSpec, TrainingSetup

_LOADING_BATCH_SIZE = 16
# In units of the field of view's radius.
_DISC_RADIUS = 0.13
_AUGMENTATION = AugmentationConfig(contrast_jitter=0.3)


class DiscFinderTask:
    """Per-pixel binary classification of low-resolution images that are kept on the device."""

    def __init__(self, device_context: DeviceContext, splits: DatasetSplits) -> None:
        self.device_context = device_context
        train = splits.train.select_first(MAX_REFERENCE_IMAGES)
        self.grades, (self.inputs, self.disc_positions) = train.grades, self._load_inputs(train)
        self.held_out, _ = self._load_inputs(splits.held_out.select_first(MAX_VALIDATION_IMAGES))

    def _load_inputs(self, dataset: FundusDataset) -> tuple[Tensor, Tensor]:
        device = self.device_context.device
        inputs = torch.empty(len(dataset), 3, DISC_RESOLUTION, DISC_RESOLUTION, device=device)
        disc_positions = inputs.new_empty(len(dataset), 2)
        for indices in torch.arange(len(dataset)).split(_LOADING_BATCH_SIZE):
            images = dataset.get_batch(indices, device)
            normalized, _ = normalize_contrast(images)
            inputs[indices] = downsample_for_disc_finder(normalized)
            disc_positions[indices] = locate_optic_discs(normalized, images.get_fov_masks())
        return inputs, disc_positions

    def sample_batch(self, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return images (batch, 3, size, size) and disc masks (batch, 1, size, size)."""
        device = self.device_context.device
        indices = to_device(sample_balanced_indices(self.grades, batch_size), device)
        transforms = _AUGMENTATION.sample_transforms(batch_size)
        inputs = warp_images(self.inputs[indices], transforms, "bilinear")
        disc = warp_points(self.disc_positions[indices], transforms)
        second_disc, background = sample_distant_points(disc), sample_distant_points(disc)
        # Images with one disc also get a background patch, so that seams do not reveal the count.
        disc_count = torch.randint(3, (batch_size, 1), device=device)
        source = disc.where(disc_count == 2, background)
        target = disc.where(disc_count == 0, second_disc)
        first_mask, second_mask = (
            (compute_distance_maps(position, DISC_RESOLUTION) < _DISC_RADIUS)
            & (disc_count > index)[..., None, None]
            for index, position in enumerate((disc, second_disc))
        )
        gains = to_device(_AUGMENTATION.sample_contrast_gains(batch_size), device)
        return copy_patches(inputs, source, target) * gains, (first_mask | second_mask).float()

    def compute_loss(self, network: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        """Return the binary cross-entropy."""
        inputs, masks = batch
        return F.binary_cross_entropy_with_logits(network(inputs), masks)

    def validate(self, network: nn.Module) -> ValidationResults:
        """Return the fraction of held-out photographs in which it finds exactly one disc."""
        with self.device_context.autocast():
            scores = compute_disc_score(network(self.held_out))
        return {"one_disc": float((scores < 0.5).float().mean())}


def _build_setup(context: TrainingContext, name: str, _deadline: float) -> TrainingSetup:
    task = DiscFinderTask(context.device_context, context.splits)
    return TrainingSetup(load_segmenter(context.checkpoint, name), task)


SPECS = [ComponentSpec("disc_finder", _build_setup, uses_mask_labels=False)]
