"""Log messages and progress bars. Both go to stderr, so that stdout holds only results."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from . import distributed

LOG_INTERVAL_SECONDS = 30

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def log_info(message: str) -> None:
    """Print `message` to stderr, on the main process only."""
    if distributed.is_main_process():
        _console.print(message)


@contextmanager
def track_progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Report progress as a bar on a terminal, and otherwise as periodic log lines.

    Yields:
        The function `update(completed, total)`.
    """
    bar = Progress(
        TextColumn(title, markup=False),
        BarColumn(),
        TextColumn("{task.completed:,.0f}/{task.total:,.0f} ETA"),
        TimeRemainingColumn(),
        console=_console,
        transient=True,
        disable=not (_console.is_terminal and distributed.is_main_process()),
        refresh_per_second=2,
        redirect_stdout=False,
    )
    task_id = bar.add_task(title, total=1)
    last_log_time = time.monotonic()

    def update(completed: int, total: int) -> None:
        nonlocal last_log_time
        bar.update(task_id, completed=completed, total=total)
        remaining = bar.tasks[0].time_remaining
        if bar.disable and remaining and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            log_info(f"{title}: {completed:,}/{total:,}, ETA {timedelta(seconds=remaining)}")

    with bar:
        yield update
