"""Sampling images that are only measured, and never filtered or written."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..model.generator import ImageGenerator
from ..runtime.logging import track_progress
from ..transforms.batch import ImageBatch
from .planning import build_request, plan_balanced_severities


def sample_unfiltered(
    generator: ImageGenerator, count: int, seed: int, title: str
) -> Iterator[tuple[int, Tensor, ImageBatch]]:
    """Sample the first candidate of each row of a balanced set, under the progress bar `title`.

    Yields:
        For each batch, its first row number, its severities (batch,) and its images.
    """
    severities = torch.from_numpy(plan_balanced_severities(count, generator.recipe))
    with track_progress(title) as update_progress:
        for rows in torch.arange(count).split(generator.recipe.batch_size):
            requests = [build_request(seed, r, float(severities[r]), 0) for r in rows.tolist()]
            yield int(rows[0]), severities[rows], generator(requests)
            update_progress(int(rows[-1]) + 1, count)
