"""Thread-parallel mapping. Image codecs, NumPy and torch release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

MAX_THREADS = 16


def get_thread_count() -> int:
    """Return the number of cores that this process may use, up to `MAX_THREADS`."""
    # The affinity mask is what a cluster scheduler allocated; cpu_count is the whole node.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_THREADS)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Apply `function` in a thread pool, preserving order. Bounded prefetch limits memory use."""
    with ThreadPoolExecutor(get_thread_count()) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 4 * get_thread_count():
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
