"""Trains the segmenter of red and bright lesions.

Lesion annotations are few and usually come from one camera. Grade 0 photographs supply the other
cameras' reflections and dust as negative examples. Half of them receive pasted lesions, so that
the camera alone does not predict an empty mask.
"""

import torch
from torch import Tensor

from ...config.components import LesionSegmenterConfig
from ...datasets.fundus_dataset import FundusDataset
from ...datasets.lesion_masks import find_annotated_rows, load_lesion_masks
from ...model.components import load_segmenter
from ...networks.layers import apply_box_filter
from ...transforms.contrast import apply_gaussian_blur
from ..context import TrainingContext
from ..spec import ComponentSpec, TrainingSetup
from .segmenter import SegmenterTask

_MAX_HEALTHY_COUNT = 1000
_FEATHER_WIDTH = 5
# A fraction of the crop width.
_BACKGROUND_SIGMA = 1 / 12
_MIN_PASTE_GAIN, _MAX_PASTE_GAIN = 0.5, 1.1


class LesionSegmenterTask(SegmenterTask):
    """`datasets` holds the annotated photographs and then, if there are any, healthy ones."""

    def combine_crops(self, crops_by_dataset: list[Tensor]) -> Tensor:
        """Paste annotated lesions into half of the healthy crops."""
        if len(crops_by_dataset) == 1:
            return crops_by_dataset[0]
        annotated, healthy = crops_by_dataset
        count = len(healthy) // 2
        pasted = paste_lesions(annotated[:count], healthy[:count])
        return torch.cat([annotated, pasted, healthy[count:]])


def paste_lesions(source: Tensor, target: Tensor) -> Tensor:
    """Add the lesions of `source`, relative to their background, to the healthy `target`.

    Both are crops (batch, 6, size, size): normalized RGB, two lesion masks and the FOV mask.
    """
    images, _, fov_masks = target.split([3, 2, 1], 1)
    masks = source[:, 3:5] * (apply_box_filter(fov_masks, _FEATHER_WIDTH) > 0.99)
    dilated = apply_box_filter(masks.amax(1, keepdim=True), _FEATHER_WIDTH) > 0.01
    alpha = apply_box_filter(dilated.float(), _FEATHER_WIDTH)
    background_sum, coverage = (
        apply_gaussian_blur(x.contiguous(), _BACKGROUND_SIGMA)
        for x in (source[:, :3] * (1 - alpha), 1 - alpha)
    )
    lesions = source[:, :3] - background_sum / (coverage.clamp(min=0) + 0.05)
    gains = torch.empty_like(alpha[..., :1, :1]).uniform_(_MIN_PASTE_GAIN, _MAX_PASTE_GAIN)
    return torch.cat([images + gains * alpha * lesions, masks, fov_masks], 1)


def _load_healthy_dataset(
    context: TrainingContext, resolution: int, masks: Tensor
) -> FundusDataset:
    train = context.splits.train
    is_healthy = torch.zeros(len(masks), dtype=torch.bool)
    is_healthy[train.rows[train.grades == 0][:_MAX_HEALTHY_COUNT]] = True
    is_healthy &= ~find_annotated_rows(context.dataset)
    fraction = context.recipe.validation_fraction
    splits = context.dataset.load_splits(resolution, context.run.directory, fraction, is_healthy)
    return splits.train.with_lesion_masks(masks)


def _build_setup(context: TrainingContext, name: str, _deadline: float) -> TrainingSetup:
    config = context.recipe.get_component(name, LesionSegmenterConfig)
    dataset, fraction = context.dataset, context.recipe.validation_fraction
    masks = load_lesion_masks(dataset, config.size, None, context.device_context.device)
    train, held_out = dataset.load_annotated_splits(
        config.size, context.run.directory, fraction, find_annotated_rows(dataset)
    ).with_lesion_masks(masks)
    healthy = _load_healthy_dataset(context, config.size, masks)
    datasets = [train, healthy] if len(healthy) else [train]
    task = LesionSegmenterTask(config, context.device_context, datasets, held_out)
    return TrainingSetup(load_segmenter(context.checkpoint, name), task, task.epoch_size)


SPECS = [ComponentSpec("lesion_segmenter", _build_setup, uses_mask_labels=False)]
