"""Whether ordinal conditioning differs from the one-hot baseline by more than the noise."""

import math
from collections.abc import Sequence
from typing import Literal, TypedDict

from ...features.comparison import Comparison
from ...metrics.agreement import GradeAgreement

Measure = Literal["kid", "grader", "probe"]
# 1 where a higher value is better.
_DIRECTIONS: dict[Measure, int] = {"kid": -1, "grader": 1, "probe": 1}


class VariantRow(TypedDict):
    """A variant's `realism` by grade, and its QWK by the CORAL `grader` and linear `probe`."""

    name: str
    grade: str
    structure: bool
    repeat: int
    guided: bool
    margins: list[float] | None
    realism: dict[str, Comparison]
    grader: GradeAgreement
    probe: GradeAgreement


class Contrast(TypedDict):
    """The `difference` of row `name` from row `baseline` in one `measure`."""

    name: str
    baseline: str
    measure: Measure
    difference: float
    noise: float
    outcome: Literal["won", "lost", "undecided"]


def compute_contrasts(rows: Sequence[VariantRow]) -> list[Contrast]:
    """Compare each ordinal row with the one-hot row that was trained and sampled the same way.

    The noise adds in quadrature the half-widths of both 95% intervals, and twice the difference
    between the baseline's two seeds, which is the only estimate of run-to-run variance.
    """
    rows_by_name = {row["name"]: row for row in rows}
    seed_rows = rows_by_name["one_hot"], rows_by_name["one_hot-repeat"]
    contrasts: list[Contrast] = []
    for row in (row for row in rows if row["grade"] != "one_hot"):
        baseline = rows_by_name[row["name"].replace(row["grade"], "one_hot")]
        for measure, direction in _DIRECTIONS.items():
            estimates = [x for r in (row, baseline, *seed_rows) if (x := _get_estimate(r, measure))]
            if len(estimates) < 4:
                continue
            values, half_widths = zip(*estimates, strict=True)
            noise = math.hypot(*half_widths[:2], 2 * (values[2] - values[3]))
            gain = direction * (values[0] - values[1])
            contrasts.append(
                {
                    "name": row["name"],
                    "baseline": baseline["name"],
                    "measure": measure,
                    "difference": round(values[0] - values[1], 4),
                    "noise": round(noise, 4),
                    "outcome": "undecided" if abs(gain) <= noise else "won" if gain > 0 else "lost",
                }
            )
    return contrasts


def _get_estimate(row: VariantRow, measure: Measure) -> tuple[float, float] | None:
    """Return the value and its interval's half-width, or None if it is undefined."""
    if measure == "kid":
        kid = row["realism"]["all"]["kid"]
        value, interval = kid["value"], kid["interval"]
    else:
        value, interval = row[measure]["qwk"], row[measure]["interval"]
    return None if value is None or interval is None else (value, (interval[1] - interval[0]) / 2)
