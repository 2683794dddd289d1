"""Calibrating and auditing the filters of image and mask pairs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..datasets.fundus_dataset import FundusDataset
from ..model.checkpoint import Checkpoint
from ..model.lineage import MASK_INDEX
from ..storage.tensor_io import save_tensors
from ..transforms import pair_corruptions
from ..transforms.acquisition import measure_acquisition
from ..transforms.batch import ImageBatch
from .anatomy import compute_log_density
from .base import FilterContext
from .calibration import MAX_CLEAN_COUNT, MAX_CORRUPTED_COUNT, Calibration, Calibrator, Transform
from .copy_search import DESCRIPTOR_KEY, build_copy_index, render_vessel_masks
from .registry import select_filter_classes

_MIN_CLEAR_COUNT = 50
_CORRUPTIONS: dict[str, Transform] = {
    "shifted_masks": pair_corruptions.shift_masks,
    "swapped_masks": pair_corruptions.swap_masks,
    "fragmented_masks": pair_corruptions.fragment_masks,
    "thickened_masks": pair_corruptions.dilate_masks,
    "no_disc": pair_corruptions.remove_optic_disc,
    "two_discs": pair_corruptions.duplicate_optic_disc,
}


def calibrate_pair_filters(
    checkpoint: Checkpoint, training: FundusDataset, held_out: FundusDataset
) -> Calibration:
    """Save the model's mask index, and calibrate the filters that need a pair model.

    Args:
        checkpoint: A pair model whose networks are already saved.
        training: Its training pairs.
        held_out: Pairs of other patients, which set the thresholds.

    Returns:
        The thresholds and their audit.
    """
    clear_training = _select_clearest(checkpoint, training.select_first(MAX_CLEAN_COUNT))
    clean = _select_clearest(checkpoint, held_out.select_first(MAX_CLEAN_COUNT))
    log_densities = [*map(compute_log_density, _iter_batches(checkpoint, clear_training))]
    index_path = checkpoint.get_tensor_path(MASK_INDEX)
    index = {
        DESCRIPTOR_KEY: _build_mask_index(checkpoint, training),
        "log_density": torch.cat(log_densities).median(),
    }
    save_tensors(index_path, index)

    context = FilterContext(checkpoint, pairs=True)
    filters = [f(context) for f in select_filter_classes(context) if f.requires_pair_model]
    calibrator, subset = Calibrator(checkpoint, filters), clean.select_first(MAX_CORRUPTED_COUNT)
    cases = {
        "clean": calibrator.score_dataset(clean),
        **{case: calibrator.score_dataset(subset, f) for case, f in _CORRUPTIONS.items()},
        "training_masks": calibrator.score_dataset(training.select_first(MAX_CORRUPTED_COUNT)),
    }
    calibration = calibrator.calibrate(cases)

    # No set may contain the held-out masks either, but calibration needed them as non-matches.
    held_out_descriptors = _build_mask_index(checkpoint, held_out)
    index[DESCRIPTOR_KEY] = torch.cat([index[DESCRIPTOR_KEY], held_out_descriptors])
    save_tensors(index_path, index)
    return calibration


def _iter_batches(checkpoint: Checkpoint, dataset: FundusDataset) -> Iterator[ImageBatch]:
    return dataset.iter_batches(checkpoint.recipe.batch_size, checkpoint.device_context.device)


def _build_mask_index(checkpoint: Checkpoint, dataset: FundusDataset) -> Tensor:
    return build_copy_index(map(render_vessel_masks, _iter_batches(checkpoint, dataset)))


def _select_clearest(checkpoint: Checkpoint, dataset: FundusDataset) -> FundusDataset:
    """Keep the `pairs.clearest` fraction, which generated pairs imitate, unless it is too few."""
    batches = _iter_batches(checkpoint, dataset)
    clarity = torch.cat([measure_acquisition(images).clarity[:, 0] for images in batches])
    is_clear = clarity >= clarity.quantile(1 - checkpoint.recipe.get_pairs().clearest)
    return dataset.subset(is_clear) if is_clear.sum() >= _MIN_CLEAR_COUNT else dataset
