"""Writing a set's shards, resumably, while the next images are being sampled."""

import shutil
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import loky
import numpy as np
from pydantic import BaseModel

from ..filters.statistics import FilterStatistics, GradeCounts
from ..runtime import distributed
from ..runtime.device import DeviceContext
from ..runtime.grades import round_to_grade
from ..runtime.logging import log_info, track_progress
from ..runtime.threads import get_thread_count
from ..storage.atomic_io import read_json, write_json
from ..storage.checksums import compute_checksum
from ..storage.png import encode_png
from ..storage.shards import Sample, plan_shards, write_shard
from .accepted import AcceptedImage, Columns
from .layout import SetLayout
from .rejection_sampling import RejectionSampler

_RECORD_DIRECTORY = ".shard-records"
# Sending a worker process several images at once saves time in the main process, which is serial.
_IMAGES_PER_TASK = 8

# Row numbers with their samples. Iterating waits for the encoders.
_EncodedRows = Iterator[tuple[int, Sample]]


class WrittenShards(NamedTuple):
    """All of a set's shards and their counts. `generated_count` excludes resumed shards."""

    paths: list[Path]
    counts: GradeCounts
    generated_count: int


class _ShardRecord(BaseModel):
    """Written after each shard, so that a resumed run can verify it and keep its counts."""

    sha256: str
    counts: GradeCounts


def write_shards(
    directory: Path,
    sampler: RejectionSampler,
    severities: np.ndarray,
    layout: SetLayout,
    device_context: DeviceContext,
) -> WrittenShards:
    """Generate the shards that are missing from `directory`.

    Each rank writes whole shards, so a set does not depend on the world size.

    Args:
        directory: The set's directory.
        sampler: The source of accepted images.
        severities: The target severity of each row (row_count,).
        layout: The set's splits and columns.
        device_context: The sampler's device, which decides how PNG files are encoded.
    """
    shard_rows = plan_shards(directory, layout.splits)
    missing = distributed.run_on_main_process(
        lambda: [shard for shard in shard_rows if not _is_shard_complete(directory, shard)]
    )
    missing_count = sum(len(shard_rows[shard]) for shard in missing)
    if resumed_count := len(severities) - missing_count:
        log_info(f"Resuming with {resumed_count:,} images already generated")
    local_shards = missing[distributed.get_rank() :: distributed.get_world_size()]
    local_count, completed_count = sum(len(shard_rows[shard]) for shard in local_shards), 0
    filters = sampler.filter_pipeline.filters
    features = layout.build_features(
        sampler.filter_pipeline.columns, has_seeds=True, has_laterality=sampler.eye is not None
    )

    def store_shard(shard: Path, rows: _EncodedRows, statistics: FilterStatistics) -> None:
        samples = dict(rows)
        write_shard(shard, (samples[row] for row in shard_rows[shard]), features)
        counts = statistics.count_by_grade([f.name for f in filters], layout.grade_count)
        record = _ShardRecord(sha256=compute_checksum(shard), counts=counts)
        write_json(_get_record_path(directory, shard), record)

    with (
        open_png_encoders(device_context) as encoders,
        ThreadPoolExecutor(1) as shard_writer,
        track_progress("Generating") as update_progress,
    ):
        pending_write: Future[None] | None = None
        for shard in local_shards:
            statistics, encoded_batches = FilterStatistics(), []
            for batch in sampler.sample_batches(shard_rows[shard], severities, statistics):
                encoded_batches.append(_start_encoding(encoders, batch.to_host()))
                completed_count += len(batch.rows)
                # The progress assumes that the other ranks run at the same speed.
                estimated_count = resumed_count + completed_count * missing_count // local_count
                update_progress(estimated_count, len(severities))
            if pending_write:  # Waiting bounds memory to two shards, and raises a failed write.
                pending_write.result()
            pending_write = shard_writer.submit(
                store_shard, shard, chain(*encoded_batches), statistics
            )
        if pending_write:
            pending_write.result()

    distributed.barrier()
    counts = distributed.run_on_main_process(
        lambda: GradeCounts.sum([_read_record(directory, shard).counts for shard in shard_rows])
    )
    return WrittenShards(list(shard_rows), counts, missing_count)


def delete_shard_records(directory: Path) -> None:
    """Delete the resume state of a set that is complete."""
    shutil.rmtree(directory / _RECORD_DIRECTORY)


def count_png_encoders() -> int:
    """Return the number of workers that encode PNG files."""
    return max(get_thread_count() - 1, 1)


def open_png_encoders(device_context: DeviceContext) -> AbstractContextManager[Executor]:
    """Return a pool of threads or, with a GPU, of processes, so that launches never await the GIL.

    The processes are loky's, because the standard library's would rerun the user's script.
    """
    worker_count = count_png_encoders()
    if device_context.is_cuda:  # They outlive a set by a few seconds, to serve the next one.
        return nullcontext(loky.get_reusable_executor(worker_count))
    return ThreadPoolExecutor(worker_count)


def _get_record_path(directory: Path, shard: Path) -> Path:
    return directory / _RECORD_DIRECTORY / f"{shard.stem}.json"


def _read_record(directory: Path, shard: Path) -> _ShardRecord:
    return _ShardRecord.model_validate(read_json(_get_record_path(directory, shard)))


def _is_shard_complete(directory: Path, shard: Path) -> bool:
    return (
        shard.exists()
        and _get_record_path(directory, shard).exists()
        and _read_record(directory, shard).sha256 == compute_checksum(shard)
    )


def _start_encoding(encoders: Executor, images: list[AcceptedImage]) -> _EncodedRows:
    """Submit the arrays of `images`. The result holds none, so each is freed once encoded."""
    arrays = [array for image in images for array in image.get_arrays().values()]
    pngs = encoders.map(encode_png, arrays, chunksize=_IMAGES_PER_TASK)
    fields, rows = [*images[0].get_arrays()], [(image.row, image.columns) for image in images]

    def build_sample(columns: Columns) -> Sample:
        files = {field: next(pngs) for field in fields}
        return Sample(label=round_to_grade(columns["severity"]), columns=columns, **files)

    return ((row, build_sample(columns)) for row, columns in rows)
