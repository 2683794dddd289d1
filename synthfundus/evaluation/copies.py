"""Statistics of copies of real eyes, and of near-duplicates within a set."""

from itertools import batched

import torch
from scipy import stats
from torch import Tensor

from ..datasets.images import collate_images
from ..features.reference import ReferenceDataset
from ..filters.copy_search import MAX_COPY_THRESHOLD, CopySearch
from ..ingest.deduplication import SAME_EYE_THRESHOLD
from ..runtime.device import DeviceContext
from ..storage.tensor_io import TensorDict
from .schema import CopyMetrics

# The fraction of other patients' eyes that may exceed the threshold for a suspected copy.
_FALSE_POSITIVE_RATE = 0.005
_MAX_BASELINE_IMAGES = 1000
_BLOCK_SIZE = 1024


def compute_baseline_similarities(
    reference: ReferenceDataset, search: CopySearch, held_out_mask: Tensor, device: torch.device
) -> Tensor:
    """Return the similarity (N,) of held-out real eyes to the training images in `search`."""
    if held_out_mask.all() or not held_out_mask.any():
        return torch.empty(0)
    images = reference.iter_images(held_out_mask.nonzero()[:_MAX_BASELINE_IMAGES, 0])
    matches = (search(collate_images(batch, device).pixels) for batch in batched(images, 64))
    return torch.cat([match.similarities.cpu() for match in matches])


def compute_copy_metrics(similarities: Tensor, baseline: Tensor) -> CopyMetrics:
    """Count copies, and test whether suspects are more frequent than among held-out eyes.

    Args:
        similarities: Each synthetic image's similarity to its nearest real image (N,).
        baseline: The output of `compute_baseline_similarities`, which may be empty.
    """
    threshold = SAME_EYE_THRESHOLD
    if len(baseline):
        threshold = min(float(baseline.quantile(1 - _FALSE_POSITIVE_RATE)), threshold)
    suspect_count = int((similarities > threshold).sum())
    real_suspect_count = int((baseline > threshold).sum())
    contingency_table = [
        [suspect_count, len(similarities) - suspect_count],
        [real_suspect_count, len(baseline) - real_suspect_count],
    ]
    return {
        "same_eye_above": SAME_EYE_THRESHOLD,
        "same_eye": int((similarities > SAME_EYE_THRESHOLD).sum()),
        "suspect_above": round(threshold, 4),
        "suspects": suspect_count,
        "beyond_chance": bool(stats.fisher_exact(contingency_table, "greater").pvalue < 0.01),
        "median": round(float(similarities.median()), 4),
        "real_count": len(baseline),
        "real_suspects": real_suspect_count,
        "real_median": round(float(baseline.median()), 4) if len(baseline) else None,
    }


def list_copy_rows(columns: TensorDict, metrics: CopyMetrics) -> list[int]:
    """Return the source rows of the images and masks that the report's verdict calls copies."""
    similarities = columns["similarities"]
    is_copy = similarities > SAME_EYE_THRESHOLD
    if metrics["beyond_chance"]:
        is_copy[similarities.topk(metrics["suspects"]).indices] = True
    if "mask_similarities" in columns:
        is_copy |= columns["mask_similarities"] > MAX_COPY_THRESHOLD
    return columns["indices"][is_copy].tolist()


def find_first_occurrences(descriptors: Tensor, device_context: DeviceContext) -> Tensor:
    """Return, for each row, the index (N,) of the first row that shows the same eye.

    Args:
        descriptors: Upright and mirrored descriptors (N, 2, D).
        device_context: The device and dtype for the pairwise similarities.
    """
    first_rows = torch.arange(len(descriptors))
    for start in range(0, len(descriptors), _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        queries = descriptors[block].to(device_context.device, device_context.dtype)
        for key_start in range(0, start + 1, _BLOCK_SIZE):
            keys = descriptors[key_start : key_start + _BLOCK_SIZE, 0].to(queries)
            has_match, offsets = ((queries @ keys.T).amax(1) > SAME_EYE_THRESHOLD).cpu().max(1)
            matched_rows = (key_start + offsets).where(has_match, first_rows[block])
            first_rows[block] = torch.minimum(first_rows[block], matched_rows)
    return first_rows
