"""The schema of `results.json`, which holds a set's evaluations and benchmarks for its card.

It is published, so no field may name a file or a directory.
"""

from pathlib import Path
from typing import NotRequired, TypedDict

from pydantic import BaseModel, ValidationError

from ..runtime.errors import UserError
from ..storage.atomic_io import read_json

RESULTS_FILENAME = "results.json"
FAULT_VERDICT = "Do not use this set as it is."


class EvaluationSummary(TypedDict):
    """One run of `evaluate`. `figures` maps a metric's title to its set and real-image values."""

    verdict: str
    warnings: list[str]
    copies: NotRequired[bool]
    extractor: str
    real_count: int
    sources: list[str]
    figures: dict[str, list[float | None]]
    judged: NotRequired[bool]


class ClassifierSummary(TypedDict):
    """The settings of the classifier that `benchmark grading` trained."""

    backbone: str
    fine_tune: bool
    partial: NotRequired[bool]
    steps: int
    seeds: int


class GradingTestSummary(TypedDict):
    """The baseline's QWK on one test set, and the gain `value` with its 95% interval."""

    count: int
    baseline: float | None
    value: float | None
    interval: list[float] | None
    verdict: str


class GradingSummary(TypedDict):
    """One run of `benchmark grading`. `chosen` and `baseline` name the arms that it compared."""

    baseline: str
    chosen: str
    caveats: list[str]
    classifier: ClassifierSummary
    sources: list[str]
    real_count: int
    tests: dict[str, GradingTestSummary]
    ratios: list[float]
    clinic: NotRequired[int | None]


class SetResults(BaseModel):
    """Every run on a set, by fingerprint, so that a card cannot show only the best one."""

    evaluate: dict[str, EvaluationSummary] = {}
    grading: dict[str, GradingSummary] = {}


def read_results(directory: Path) -> SetResults:
    """Return the results recorded beside the set in `directory`, which may be none.

    Raises:
        UserError: If the file is invalid.
    """
    path = directory / RESULTS_FILENAME
    try:
        return SetResults.model_validate(read_json(path) if path.exists() else {})
    except ValidationError as error:
        raise UserError(
            f"{path} is invalid; restore it, or delete it and evaluate again."
        ) from error
