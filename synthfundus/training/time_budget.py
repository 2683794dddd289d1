"""Converts a wall-clock budget into step and round counts, and persists them for resuming."""

import time
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel

from ..runtime import distributed
from ..runtime.profiling import time_section
from ..storage.atomic_io import read_json, write_json


class _BudgetRecord(BaseModel):
    counts: dict[str, int] = {}
    seconds: float = 0.0


class TimeBudget:
    """The elapsed time and the fixed counts of one training run, preserved across restarts.

    Args:
        path: The JSON file that holds the state.
        minutes: The total budget.
        start_time: The `time.monotonic()` value at which this process began the run.

    Attributes:
        counts: The step and round counts fixed so far, by dotted recipe key.
    """

    def __init__(self, path: Path, minutes: float, start_time: float) -> None:
        record = distributed.run_on_main_process(
            lambda: _BudgetRecord.model_validate(read_json(path) if path.exists() else {})
        )
        self._path, self._total_seconds = path, 60 * minutes
        self._origin = start_time - record.seconds
        self.counts = record.counts

    def get_elapsed_seconds(self) -> float:
        """Return the time used, including that of earlier processes up to their last save."""
        return time.monotonic() - self._origin

    def get_remaining_seconds(self) -> float:
        """Return the unused budget, which is never negative."""
        return max(self._total_seconds - self.get_elapsed_seconds(), 0)

    def fix_count(self, key: str, count: int) -> int:
        """Persist `count` under the recipe key `key` and return it."""
        self.counts[key] = count
        self.save()
        return count

    def save(self) -> None:
        """Persist the state. Call it after storing work, so that lost work costs no budget."""
        if distributed.is_main_process():
            record = _BudgetRecord(counts=self.counts, seconds=self.get_elapsed_seconds())
            write_json(self._path, record)

    def run_rounds(
        self,
        key: str,
        fixed_count: int | None,
        seconds: float,
        allowed_counts: range,
        run_round: Callable[[int], object],
    ) -> int:
        """Call `run_round` with indices 0, 1, ..., divided among the ranks.

        Args:
            key: The recipe key under which the count is persisted.
            fixed_count: The number of rounds. None uses a persisted count, or else `seconds`.
            seconds: The approximate time to spend if the count is open.
            allowed_counts: The bounds of a count that `seconds` determines.
            run_round: Does the work of one round, given its index.

        Returns:
            The number of rounds.
        """
        count = fixed_count or self.counts.get(key)
        start_time, completed, max_count = time.monotonic(), 0, count or allowed_counts[-1]
        rank, world_size = distributed.get_rank(), distributed.get_world_size()

        def has_time_left() -> bool:
            elapsed = time.monotonic() - start_time
            return elapsed * (completed + world_size / 2) / completed < seconds

        while completed < max_count and (
            count or completed < allowed_counts[0] or distributed.run_on_main_process(has_time_left)
        ):
            if completed + rank < max_count:
                with time_section(key):
                    run_round(completed + rank)
            completed = min(completed + world_size, max_count)
        distributed.barrier()
        return count or self.fix_count(key, completed)
