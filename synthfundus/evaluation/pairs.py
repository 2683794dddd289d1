"""Vessel mask metrics of image-mask pairs. None of them uses a network."""

from dataclasses import dataclass
from itertools import batched, islice

import numpy as np
from torch import Tensor

from ..datasets.images import collate_images
from ..features.reference import ReferenceDataset
from ..filters.copy_search import (
    MAX_COPY_THRESHOLD,
    CopySearch,
    build_copy_index,
    render_vessel_masks,
)
from ..metrics.vessels import (
    compute_fragment_fraction,
    compute_ridge_correlation,
    compute_vessel_density,
)
from ..runtime.device import DeviceContext
from ..storage.tensor_io import TensorDict, concatenate_batches
from ..transforms.batch import ImageBatch
from .schema import MaskDistribution, PairMetrics

# At 256 px, annotations of the four public vessel datasets score above 0.55, and shifted or
# swapped ones below 0.2.
_MIN_ALIGNMENT = 0.3
_MAX_REAL_PAIRS, _BATCH_SIZE = 5000, 16


def measure_pairs(images: ImageBatch, mask_search: CopySearch | None = None) -> TensorDict:
    """Return `alignment`, `density`, `fragments` and, with a search, `mask_similarities` (N,)."""
    vessel_masks = images.require_vessel_masks()
    measurements = {
        "alignment": compute_ridge_correlation(images.pixels, vessel_masks),
        "density": compute_vessel_density(vessel_masks, images.get_fov_masks()),
        "fragments": compute_fragment_fraction(vessel_masks),
    }
    if mask_search is not None:
        matches = mask_search(render_vessel_masks(images).pixels)
        measurements["mask_similarities"] = matches.similarities
    return measurements


@dataclass(frozen=True)
class ReferencePairs:
    """The `measure_pairs` output of the real pairs, and a copy search over their masks."""

    measurements: TensorDict
    mask_search: CopySearch

    @classmethod
    def load(
        cls, reference: ReferenceDataset, max_rotation_degrees: float, device_context: DeviceContext
    ) -> "ReferencePairs | None":
        """Measure up to 5,000 pairs of `reference`. Returns None if it has no masks."""
        batches = []
        for batch in batched(islice(reference.iter_pairs(), _MAX_REAL_PAIRS), _BATCH_SIZE):
            images = collate_images(batch, device_context.device)
            index = build_copy_index([render_vessel_masks(images)])
            batches.append(measure_pairs(images) | {"index": index})
        if not batches:
            return None
        measurements = concatenate_batches(batches)
        index = measurements.pop("index").to(device_context.device)
        return cls(measurements, CopySearch(index, max_rotation_degrees, device_context))


def compute_pair_metrics(measurements: TensorDict, real: ReferencePairs | None) -> PairMetrics:
    """Summarise a set's `measure_pairs` output beside that of the `real` pairs, if any."""

    def summarize_metric(name: str) -> MaskDistribution:
        median, percentiles = _compute_percentiles(measurements[name])
        real_median, real_percentiles = (
            _compute_percentiles(real.measurements[name]) if real else (None, None)
        )
        return {
            "median": median,
            "range": percentiles,
            "real_median": real_median,
            "real_range": real_percentiles,
        }

    return {
        "alignment": summarize_metric("alignment"),
        "density": summarize_metric("density"),
        "fragments": summarize_metric("fragments"),
        "aligned_above": _MIN_ALIGNMENT,
        "misaligned": int((measurements["alignment"] < _MIN_ALIGNMENT).sum()),
        "real_count": len(real.measurements["density"]) if real else 0,
        "copied": (
            int((measurements["mask_similarities"] > MAX_COPY_THRESHOLD).sum()) if real else None
        ),
    }


def _compute_percentiles(values: Tensor) -> tuple[float, list[float]]:
    p5, median, p95 = np.quantile(values.double(), [0.05, 0.5, 0.95]).round(4).tolist()
    return median, [p5, p95]
