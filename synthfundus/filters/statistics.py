"""Counting candidates, acceptances and rejections."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..runtime.grades import round_to_grade


@dataclass(frozen=True)
class GradeCounts:
    """Counts with one entry for each grade. A set without grades has a single entry."""

    candidates: list[int]
    accepted: list[int]
    rejections: dict[str, list[int]]

    @classmethod
    def sum(cls, counts: Sequence[Self]) -> Self:
        """Add the counts of several shards."""

        def add(rows: Iterable[list[int]]) -> list[int]:
            return np.sum(list(rows), 0).tolist()

        return cls(
            add(count.candidates for count in counts),
            add(count.accepted for count in counts),
            {name: add(c.rejections[name] for c in counts) for name in counts[0].rejections},
        )


class FilterStatistics:
    """Running counts by severity. A candidate counts under each of its rejection reasons."""

    def __init__(self) -> None:
        self.candidates: Counter[float] = Counter()
        self.accepted: Counter[float] = Counter()
        self.rejections: defaultdict[float, Counter[str]] = defaultdict(Counter)

    def record(self, severity: float, rejection_reasons: Sequence[str]) -> None:
        """Count one candidate, which was accepted if `rejection_reasons` is empty."""
        self.candidates[severity] += 1
        self.accepted[severity] += not rejection_reasons
        self.rejections[severity].update(rejection_reasons)

    def count_by_grade(self, reasons: Iterable[str], grade_count: int) -> GradeCounts:
        """Group the counts by nearest grade, with a row of rejections for each of `reasons`."""
        grades = range(grade_count)

        def group(counts: dict[float, int]) -> list[int]:
            return [sum(n for s, n in counts.items() if round_to_grade(s) == g) for g in grades]

        rejections = {
            reason: group({severity: n[reason] for severity, n in self.rejections.items()})
            for reason in reasons
        }
        return GradeCounts(group(self.candidates), group(self.accepted), rejections)
