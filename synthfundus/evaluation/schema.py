"""The structure of report.json."""

from typing import Literal, NotRequired, TypedDict

from pydantic import JsonValue

from ..features.comparison import Comparison
from ..metrics.agreement import GradeAgreement, QwkEstimate


class SetInfo(TypedDict):
    """The evaluated set. `counts` is per grade, and `skipped` counts excluded files by reason."""

    name: str
    count: int
    counts: list[int]
    skipped: dict[str, int]
    fid_gate: dict[str, JsonValue] | None


class ReferenceInfo(TypedDict):
    """The real data. `trained_the_model` is None if the set's generator is unknown."""

    name: str
    count: int
    counts: list[int]
    sources: list[dict[str, JsonValue]]
    trained_the_model: bool | None


class LabelMetrics(TypedDict):
    """Agreement of the evaluator `judge` with the synthetic labels and held-out real labels."""

    judge: str
    set: GradeAgreement
    real: GradeAgreement


class ShortcutMetrics(TypedDict):
    """The QWK of a random forest on features that should not predict the grade."""

    set: QwkEstimate
    real: QwkEstimate


class SharpnessMetrics(TypedDict):
    """Median sharpness, with the real images' 5th and 95th percentiles."""

    median: float
    real_median: float
    real_range: list[float]


class DuplicateMetrics(TypedDict):
    """The number of distinct eyes among the images that were compared pairwise."""

    compared: int
    distinct: int


class CopyMetrics(TypedDict):
    """Counts above the same-eye and suspect thresholds, for the set and held-out real images."""

    same_eye_above: float
    same_eye: int
    suspect_above: float
    suspects: int
    beyond_chance: bool
    median: float
    real_count: int
    real_suspects: int
    real_median: float | None


class MaskDistribution(TypedDict):
    """The median and the 5th and 95th percentiles of a mask metric."""

    median: float
    range: list[float]
    real_median: float | None
    real_range: list[float] | None


class PairMetrics(TypedDict):
    """Vessel mask metrics. `copied` is None if the real data has no masks."""

    alignment: MaskDistribution
    density: MaskDistribution
    fragments: MaskDistribution
    aligned_above: float
    misaligned: int
    real_count: int
    copied: int | None


class RealSubsetMetrics(TypedDict):
    """Baselines on a subset of the real images."""

    counts: list[int]
    grades: GradeAgreement
    shortcut: QwkEstimate


class SourceMetrics(RealSubsetMetrics):
    """Metrics against one source. `nearest_share` of the set has its nearest neighbour there."""

    realism: Comparison
    nearest_share: float


class NearestNeighbor(TypedDict):
    """A synthetic image and its most similar real image."""

    image: str
    grade: int
    similarity: float
    real_row: int
    real_source: str
    real_file: str
    real_grade: int | None
    mirrored: bool


class ReportMetrics(TypedDict):
    """All aggregate measurements."""

    synthfundus_version: str
    extractor: str
    hardware: str
    size: int
    graded: bool
    classes: list[str]
    set: SetInfo
    real: ReferenceInfo
    realism: dict[str, Comparison]
    grades: LabelMetrics
    shortcut: ShortcutMetrics
    haze: ShortcutMetrics
    sharpness: SharpnessMetrics
    repeats: DuplicateMetrics
    copies: CopyMetrics
    sources: dict[str, SourceMetrics]
    pairs: NotRequired[PairMetrics]


class ReportWarning(TypedDict):
    """A failed check."""

    level: Literal["fault", "caution"]
    code: str
    text: str


class Verdict(TypedDict):
    """The most severe warning level, its summary sentence, and all warnings."""

    level: Literal["fault", "caution", "sound"]
    verdict: str
    warnings: list[ReportWarning]


class Report(Verdict, ReportMetrics):
    """report.json without its per-image `nearest` list."""
