"""`generate --dry-run`: estimating a set's cost from a few batches that are discarded."""

import math
import time
from collections import Counter
from itertools import count, islice
from pathlib import Path
from typing import final

import numpy as np

from ..filters.statistics import FilterStatistics
from ..runtime.device import DeviceContext, PeakMemory
from ..storage.png import encode_png
from ..storage.shards import plan_shards
from .layout import SetLayout
from .rejection_sampling import Attempt, RejectionSampler, check_acceptance_rate
from .writer import count_png_encoders

# Sampling lasts for the longer of these: a time that leaves start-up most of 20 seconds, and a
# fraction of the estimate that keeps the whole dry run under a tenth of the job.
_MIN_BUDGET_SECONDS, _BUDGET_FRACTION = 4.0, 0.04
# More candidates than this would hardly improve the estimate.
_SUFFICIENT_CANDIDATE_COUNT = 256
# Each severity's acceptance rate is shrunk towards the overall one by this many candidates.
_PRIOR_CANDIDATE_COUNT = 4


@final
class DryRunEstimate(PeakMemory):
    """The estimated cost of `count` images. `accepted_share` is the acceptance rate."""

    dry_run: bool
    count: int
    accepted_share: float
    minutes: float
    disk_bytes: int


def estimate_cost(
    sampler: RejectionSampler,
    severities: np.ndarray,
    layout: SetLayout,
    device_context: DeviceContext,
    world_size: int,
) -> DryRunEstimate:
    """Time a set's first rows, which have its mix of grades, and extrapolate.

    Batches double from one image while the time budget allows, so that a slow model stops early.
    The arguments are those of `write_shards`, and the number of ranks that would share the set.

    Raises:
        LowAcceptanceRateError: If the real run would stop for that reason.
    """
    quotas, statistics = Counter(severities.tolist()), FilterStatistics()
    shard_sizes = [len(rows) for rows in plan_shards(Path(), layout.splits).values()]
    busiest_rank_fraction = sum(shard_sizes[::world_size]) / len(severities)
    start, batch_size, encoding_seconds, byte_count = time.perf_counter(), 1, 0.0, 0
    seconds_per_candidate: list[float] = []
    retries: list[Attempt] = []
    next_rows = count()
    while True:
        # Retries come first: a row keeps its colour and haze, so its rejections are correlated.
        previous_count, rows = (
            statistics.candidates.total(),
            islice(next_rows, max(batch_size - len(retries), 0)),
        )
        attempts = [
            *retries,
            *(Attempt(row, float(severities[row % len(severities)])) for row in rows),
        ]
        batch_start = time.perf_counter()
        accepted, retries = sampler.run_attempts(attempts, statistics)
        images = accepted.to_host() if accepted else []
        sampled = time.perf_counter()
        byte_count += sum(len(encode_png(a)) for i in images for a in i.get_arrays().values())
        encoding_seconds += time.perf_counter() - sampled
        candidate_count, accepted_count = statistics.candidates.total(), statistics.accepted.total()
        seconds_per_candidate.append((sampled - batch_start) / (candidate_count - previous_count))
        for severity in quotas:
            check_acceptance_rate(statistics, severity)
        if not accepted_count:  # The rate has no estimate yet.
            batch_size = min(2 * batch_size, sampler.batch_size)
            continue

        # The first batch of each size also compiles kernels, so a slow timing is an outlier.
        candidate_seconds = min(seconds_per_candidate[-2:])
        sampling = candidate_seconds * _estimate_candidate_count(quotas, statistics)
        encoding = encoding_seconds / accepted_count * len(severities)
        # The encoders share a CPU's cores with sampling, but run while a GPU samples.
        encoding /= count_png_encoders()
        seconds = max(sampling, encoding) if device_context.is_cuda else sampling + encoding
        seconds *= busiest_rank_fraction

        is_full_size = batch_size >= sampler.batch_size
        batch_size = min(2 * batch_size, sampler.batch_size)
        next_end = time.perf_counter() - start + batch_size * candidate_seconds
        if next_end > max(_MIN_BUDGET_SECONDS, _BUDGET_FRACTION * seconds) or (
            is_full_size
            and candidate_count >= min(_SUFFICIENT_CANDIDATE_COUNT, 2 * len(severities))
            and candidate_count >= 3 * batch_size
        ):
            break
    return {
        "dry_run": True,
        "count": len(severities),
        "accepted_share": round(accepted_count / candidate_count, 3),
        "minutes": round(seconds / 60, 2),
        "disk_bytes": math.ceil(byte_count / accepted_count * len(severities)),
        **device_context.get_peak_memory(),
    }


def _estimate_candidate_count(quotas: Counter[float], statistics: FilterStatistics) -> float:
    """Estimate the candidates that fill `quotas`. Low acceptance in one grade dominates that."""
    prior_accepted = (
        _PRIOR_CANDIDATE_COUNT * statistics.accepted.total() / statistics.candidates.total()
    )
    return sum(
        quota
        * (statistics.candidates[severity] + _PRIOR_CANDIDATE_COUNT)
        / (statistics.accepted[severity] + prior_accepted)
        for severity, quota in quotas.items()
    )
