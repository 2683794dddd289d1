"""A single streaming pass over a set, which retains features, scores and a few example images."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import batched

import numpy as np
import torch

from ..datasets.images import DecodedImage, collate_images
from ..features.extractor import FeatureExtractor, stack_haze_features
from ..filters.copy_search import CopySearch
from ..runtime.logging import track_progress
from ..storage.contact_sheets import COLUMN_COUNT
from ..storage.tensor_io import TensorDict, write_batch_rows
from ..transforms.descriptors import MIRRORED, UPRIGHT, compute_descriptors
from .evaluators import GradeEvaluator
from .pairs import measure_pairs

_NEAREST_EXAMPLE_COUNT, _PAIR_EXAMPLE_COUNT, _LESION_EXAMPLE_COUNT = 12, 4, 10
# The duplicate search is quadratic, so it covers only this many images.
_MAX_DUPLICATE_SEARCH_SIZE = 10_000


@dataclass
class DatasetFeatures:
    """The result of `scan_images`.

    Attributes:
        columns: Per-image tensors: `indices`, `grades`, `features`, `scores`, `shortcut_features`,
            `haze_features`, `sharpness`, and the nearest real image's `similarities`,
            `nearest_rows` and `mirrored`. The first 10,000 images also have `descriptors`, and
            pairs have the `measure_pairs` output.
        examples_by_grade: The first images of each grade.
        nearest_examples: The images most similar to a real image, in descending similarity.
        first_pairs: The first image-mask pairs.
        least_aligned_pairs: The pairs with the lowest alignment, in ascending order.
        first_with_lesion_masks: The first images, if the set has lesion masks.
    """

    columns: TensorDict = field(default_factory=dict)
    examples_by_grade: dict[int, list[np.ndarray]] = field(
        default_factory=lambda: defaultdict(list)
    )
    nearest_examples: list[np.ndarray] = field(default_factory=list)
    first_pairs: list[DecodedImage] = field(default_factory=list)
    least_aligned_pairs: list[DecodedImage] = field(default_factory=list)
    first_with_lesion_masks: list[DecodedImage] = field(default_factory=list)


def scan_images(
    decoded_images: Iterable[DecodedImage],
    max_count: int,
    extractor: FeatureExtractor,
    evaluator: GradeEvaluator,
    image_search: CopySearch,
    mask_search: CopySearch | None,
) -> DatasetFeatures:
    """Extract features, predict grades and find nearest real images.

    Args:
        decoded_images: The synthetic images.
        max_count: An upper bound on their number, used to preallocate the columns.
        extractor: The feature network.
        evaluator: The grader.
        image_search: A copy search over the real images.
        mask_search: A copy search over the real masks, if there are any.
    """
    result, row_count = DatasetFeatures(), 0
    nearest_heap: list[tuple[float, int, np.ndarray]] = []
    least_aligned: list[tuple[float, DecodedImage]] = []
    descriptor_count = min(max_count, _MAX_DUPLICATE_SEARCH_SIZE)
    with track_progress("Evaluating") as update_progress:
        for batch in batched(decoded_images, extractor.batch_size):
            images = collate_images(batch, extractor.device_context.device)
            extracted, matches = extractor(images), image_search(images.pixels)
            fov_extents = torch.tensor([image.fov_extent for image in batch])
            shortcut_features = [images.apertures, fov_extents, extracted["mean_colors"]]
            columns = {
                "indices": torch.tensor([image.index for image in batch]),
                "grades": torch.tensor([image.grade for image in batch]),
                "features": extracted["features"],
                "scores": evaluator(batch, extracted),
                "shortcut_features": torch.cat(shortcut_features, 1),
                "haze_features": stack_haze_features(extracted),
                "sharpness": extracted["sharpness"],
                "similarities": matches.similarities,
                "nearest_rows": matches.rows,
                "mirrored": matches.mirrored,
            }
            if images.vessel_masks is not None:
                columns |= measure_pairs(images, mask_search)
                result.first_pairs += batch[: _PAIR_EXAMPLE_COUNT - len(result.first_pairs)]
                least_aligned += zip(columns["alignment"].tolist(), batch, strict=True)
                least_aligned.sort(key=lambda entry: entry[0])
                del least_aligned[_PAIR_EXAMPLE_COUNT:]
            write_batch_rows(result.columns, columns, row_count, max_count)
            descriptors = compute_descriptors(images.pixels, UPRIGHT + MIRRORED).half()
            write_batch_rows(
                result.columns, {"descriptors": descriptors}, row_count, descriptor_count
            )
            for image, similarity in zip(batch, matches.similarities.tolist(), strict=True):
                if len(result.examples_by_grade[image.grade]) < COLUMN_COUNT:
                    result.examples_by_grade[image.grade].append(image.pixels)
                if image.lesion_png and row_count < _LESION_EXAMPLE_COUNT:
                    result.first_with_lesion_masks.append(image)
                heapq.heappush(nearest_heap, (similarity, -row_count, image.pixels))
                if len(nearest_heap) > _NEAREST_EXAMPLE_COUNT:
                    heapq.heappop(nearest_heap)
                row_count += 1
            update_progress(row_count, max_count)
    result.columns = {name: values[:row_count] for name, values in result.columns.items()}
    result.nearest_examples = [pixels for *_, pixels in sorted(nearest_heap, reverse=True)]
    result.least_aligned_pairs = [image for _, image in least_aligned]
    return result
