"""`SyntheticFundusDataset`: an endless supply of new images for a training loop."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from ..filters.statistics import FilterStatistics
from ..generation.accepted import AcceptedImage
from ..generation.planning import validate_image_count
from ..runtime.arguments import check_arguments
from ..runtime.seeding import derive_seed
from .fundus import FundusPipeline
from .images import convert_images
from .loaded_model import Grade, SamplerOptions

_MAX_WORKER_COUNT = 1024
# Rejected rows are retried at the end of a chunk. Short chunks keep the stream balanced throughout.
_BATCHES_PER_CHUNK = 8


class SyntheticSample(TypedDict):
    """A float `image` (3, height, width) from 0 to 1, its `label`, and any masks.

    `mask` is a float (1, height, width), and `lesion_mask` has int64 class ids (height, width).
    """

    image: Tensor
    label: int
    mask: NotRequired[Tensor]
    lesion_mask: NotRequired[Tensor]


class SyntheticFundusDataset(IterableDataset[SyntheticSample]):
    """Streams balanced, filtered samples that never repeat across workers, ranks or epochs.

    Each pass generates new images, without a call to `set_epoch`. Every rank yields `len(dataset)`
    samples, so it needs no `DistributedSampler`. With a CUDA pipeline, use `num_workers=0`.

    Args:
        pipeline: The generator.
        length: The samples in one epoch, over all ranks. It is rounded up to a multiple of them.
        grades: The grades to cycle through. By default all.
        seed: Determines the stream, together with the numbers of ranks and workers.
        transform: Maps each sample's dictionary to the one that is yielded.
        pairs: Add each image's vessel `mask`.
        masks: The masks to add: "vessels" (as `pairs`), "lesions" or "vessels,lesions".
        size: The resolution in pixels. By default the model's.
        no_filter: Skip the quality filters. The copy check still runs.

    Raises:
        UserError: If an argument is invalid.
    """

    @check_arguments
    def __init__(
        self,
        pipeline: FundusPipeline,
        length: int,
        *,
        grades: Sequence[Grade] | None = None,
        seed: int = 0,
        transform: Callable[[SyntheticSample], Any] | None = None,
        pairs: bool = False,
        masks: str | Sequence[str] | None = None,
        size: int | None = None,
        no_filter: bool = False,
    ) -> None:
        validate_image_count(length, "length")
        self.pipeline, self.length, self.seed, self.transform = pipeline, length, seed, transform
        self._options = SamplerOptions(pairs, size, no_filter).with_masks(masks)
        pipeline.model.resolve_checkpoint(self._options)
        count = len(pipeline.classes or [None]) if grades is None else 1
        self._severities: list[float] = pipeline.model.plan_severities(grades, count).tolist()
        # Each worker's number of passes. Workers iterate over copies, so only shared memory lasts.
        self._epochs = torch.zeros(_MAX_WORKER_COUNT, dtype=torch.long).share_memory_()
        self._rank = int(os.environ.get("RANK", "0"))
        self._world_size = int(os.environ.get("WORLD_SIZE", "1"))

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`, so that a resumed run continues with new images."""
        self._epochs.fill_(epoch)

    def __len__(self) -> int:
        self._read_process_group()
        return math.ceil(self.length / self._world_size)

    def __iter__(self) -> Iterator[SyntheticSample]:
        worker, length = get_worker_info(), len(self)
        worker_id, worker_count = (worker.id, worker.num_workers) if worker else (0, 1)
        epoch = int(self._epochs[worker_id])
        self._epochs[worker_id] += 1
        seed = derive_seed("stream", self.seed, self._rank, worker_id, epoch)
        # Contiguous rows of a round-robin plan are balanced for each worker and in total. Their
        # offset rotates any remainder through the grades.
        offset = (epoch * self._world_size + self._rank) * length
        start, stop = (offset + length * n // worker_count for n in (worker_id, worker_id + 1))
        return self._iter_samples(seed, range(start, stop))

    def _iter_samples(self, seed: int, rows: range) -> Iterator[SyntheticSample]:
        sampler, statistics = (
            self.pipeline.model.build_sampler(self._options, seed),
            FilterStatistics(),
        )
        chunk_size = _BATCHES_PER_CHUNK * sampler.batch_size
        for start in range(0, len(rows), chunk_size):
            chunk = rows[start : start + chunk_size]
            severities = {row: self._severities[row % len(self._severities)] for row in chunk}
            for image in sampler.sample(chunk, severities, statistics):
                sample = self._build_sample(image, severities[image.row])
                yield self.transform(sample) if self.transform else sample

    def _build_sample(self, accepted: AcceptedImage, severity: float) -> SyntheticSample:
        def to_tensor(array: np.ndarray) -> Tensor:
            return torch.as_tensor(convert_images([array], "pt"))[0]

        label = self.pipeline.model.get_label(severity)
        sample = SyntheticSample(image=to_tensor(accepted.pixels), label=label)
        if accepted.vessel_mask is not None:
            sample["mask"] = to_tensor(accepted.vessel_mask)
        if accepted.lesion_mask is not None:
            sample["lesion_mask"] = torch.from_numpy(accepted.lesion_mask).long()
        return sample

    def _read_process_group(self) -> None:
        """Prefer torch's process group to the launcher's variables, which `spawn` does not set."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._rank = torch.distributed.get_rank()
            self._world_size = torch.distributed.get_world_size()

    def __getstate__(self) -> dict[str, object]:
        self._read_process_group()  # A worker process has no process group of its own.
        return vars(self)
