"""Wall-clock timing of named code sections, for benchmarks and dry runs."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Section name -> the duration of each execution, in seconds.
Timings = defaultdict[str, list[float]]

_timings_stack: list[Timings] = []


@contextmanager
def record_timings() -> Iterator[Timings]:
    """Collect the duration of every `time_section` that runs inside the block."""
    _timings_stack.append(defaultdict(list))
    try:
        yield _timings_stack[-1]
    finally:
        _timings_stack.pop()


@contextmanager
def time_section(name: str) -> Iterator[None]:
    """Time a block under `name`. This is a no-op outside `record_timings`."""
    if not _timings_stack:
        yield
        return
    start_time = read_synchronized_clock()
    yield
    _timings_stack[-1][name].append(read_synchronized_clock() - start_time)


def read_synchronized_clock() -> float:
    """Wait for all queued GPU work, and return `time.perf_counter()`."""
    if torch.cuda.is_initialized():  # Otherwise a section ends while its kernels are still queued.
        torch.cuda.synchronize()
    return time.perf_counter()
