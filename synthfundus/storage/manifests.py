"""The schema of `manifest.json`, which describes every output directory and its lineage."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, JsonValue

from ..config.recipe import Recipe
from ..config.sections import SamplerRecord
from ..runtime.grades import ICDR, LabelScale
from .migrations import FORMAT_VERSION

OutputKind = Literal["data", "model", "set", "report", "counterfactual", "export"]

MANIFEST_FILENAME = "manifest.json"
CARD_FILENAME = "README.md"
KIND_DESCRIPTIONS: dict[OutputKind, str] = {
    "data": "prepared data set",
    "model": "model",
    "set": "generated set",
    "report": "report",
    "counterfactual": "counterfactual of a real eye",
    "export": "directory of exported images",
}
# The command that creates each kind of output.
KIND_COMMANDS: dict[OutputKind, str] = {
    "data": "prepare",
    "model": "train",
    "set": "generate",
    "report": "evaluate",
    "counterfactual": "counterfactual",
    "export": "export",
}


class Record(BaseModel):
    """An immutable part of a manifest."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")


class ManifestHeader(Record):
    """The fields that are written as soon as a run locks its output directory."""

    kind: OutputKind
    format_version: int = FORMAT_VERSION
    synthfundus_version: str = ""
    fingerprint: str = ""
    """The digest of the run's inputs and settings."""
    complete: bool = False


class Manifest(ManifestHeader):
    """The manifest of a complete output. `finalize_output` sets the header fields and `files`."""

    files: dict[str, str] = {}
    """Relative path -> SHA-256."""

    @classmethod
    def get_kind(cls) -> OutputKind:
        """Return the kind of output that this manifest class describes."""
        return cls.model_fields["kind"].default


class SourceCredit(Record):
    """The attribution of one source of real images, of which `kept` were used."""

    name: str
    terms: str
    credit: str
    kept: int


class DataManifest(Manifest):
    """A prepared data set."""

    kind: Literal["data"] = "data"
    size: int
    kept: int
    rejected: int
    rejections: dict[str, int]
    """Rejection reason -> image count."""
    classes: LabelScale = ICDR
    counts: dict[str, list[int]]
    """Split -> image count of each grade."""
    sources: list[SourceCredit]
    source_digest: str | None = None
    """One digest of all image files in the source directories, if it is known."""
    auto_split_sources: list[str]
    """The sources that had images without a predefined split."""
    ungraded: dict[str, int] | None = None
    """Split -> count of images without a grade. None for data without any masks."""
    pairs: dict[str, int] | None = None
    """Split -> count of images with a vessel mask. None for data without vessel masks."""
    lesion_masks: dict[str, int] | None = None
    """Split -> count of images with a lesion mask. None for data without lesion masks."""


class TrainingData(Record):
    """The data that a model was trained on."""

    checksum: str
    """The fingerprint of the data manifest's `files`."""
    source_digest: str | None = None
    """The data manifest's. It identifies the whole collection, and no single photograph."""
    sources: list[SourceCredit]
    training_counts: list[int]
    """Per grade, as is `validation_counts`."""
    validation_counts: list[int]
    ungraded_counts: list[int] = [0, 0]
    """Training and validation images without a grade."""


class ComponentRecord(Record):
    """The outcome of training one network."""

    parameter_count: int
    steps: int
    validation_metrics: dict[str, float | None]
    borrowed: bool = False
    """Whether the weights were copied from another model."""


class AuditResult(Record):
    """The fraction of `count` probe images that each filter rejected."""

    count: int
    rejected: dict[str, float]


# Probe name ("clean", or an injected corruption) -> result.
Audit = dict[str, AuditResult]


class MaskRecord(Record):
    """How many training masks people annotated, and how many the segmenter labelled."""

    annotated: int
    model_labelled: int
    sources: list[str]


class PairCalibration(Record):
    """The calibration of the filters for image and mask pairs."""

    thresholds: dict[str, float]
    audit: Audit
    masks: MaskRecord


class CopyRate(Record):
    """How many of `count` unfiltered samples resembled a training image, before publication."""

    count: int
    flagged: dict[str, int]
    same_eye: int
    highest: float
    """The highest similarity to a training image."""


class ModelReference(Record):
    """A model, identified by its file checksums, and its training data."""

    files: dict[str, str] = {}
    data: TrainingData


class ParentModel(ModelReference):
    """A model that another was fine-tuned from."""

    name: str
    license: str | None


class ModelLineage(ModelReference):
    """The part of a model's manifest that the sets it generates record."""

    recipe: Recipe
    pretrained: list[str]
    """The timm models whose weights were used in training."""
    components: dict[str, ComponentRecord]
    audit: Audit
    pairs: PairCalibration | None = None
    parents: list[ParentModel] = []
    """Nearest first."""
    license: str | None = None
    copy_rate: CopyRate | None = None


class FilterModelLineage(ModelLineage):
    """The model that filtered a set, with its calibrated thresholds before any `--limit`."""

    thresholds: dict[str, float]


class ModelManifest(ModelLineage, Manifest):
    """A trained model."""

    kind: Literal["model"] = "model"
    thresholds: dict[str, float]
    margins: list[float] | None = None
    """The position of each grade, if the denoiser has learned ordinal margins."""
    minutes: float
    hardware: str
    format: str = "safetensors"
    repo: str | None = None
    exported: bool = False
    """Whether `publish` wrote this directory."""


class SetSettings(Record):
    """How a set was generated. Only `filtered` is known for another generator's images."""

    quotas: dict[str, int] = {}
    """Severity -> image count."""
    seed: int | None = None
    sampling: SamplerRecord | None = None
    eye: Literal["left", "right"] | None = None
    given_masks: str | None = None
    """The fingerprint of the masks of `--from-masks`, which may be those of real eyes."""
    filtered: bool


class FidGateResult(Record):
    """The outcome of comparing a set's FID with `max_fid`."""

    passed: bool
    max_fid: float
    fid: float | None
    floor: float | None
    """The real-versus-real FID at the same sample size."""
    reason: str | None
    """Why the FID could not be measured."""
    sample_size: int
    extractor: str
    real: str
    """The checksum of the reference data."""
    inherited: bool = False
    """Whether the result was measured on the set that this one was filtered from."""


class CopyCheckRecord(Record):
    """The real images that `filter --real` searched a set for."""

    count: int
    sources: list[SourceCredit]
    checksum: str | None = None


class CopyFinding(Record):
    """Copies that `evaluate` found among a set's images, in a search of `real_count` real ones."""

    real_count: int
    rows: list[int] | None
    """The rows that hold them, or None if those were not recorded."""


class FailedEvaluation(Record):
    """The `warnings` of an `evaluate` run whose verdict was "Do not use"."""

    warnings: list[str]
    inherited: bool = False
    """Whether the run evaluated the set that this one was filtered from."""


class SetManifest(Manifest):
    """A generated or filtered set. Counts are per grade, or one total for an ungraded set."""

    kind: Literal["set"] = "set"
    format: Literal["parquet", "webdataset"] = "parquet"
    size: int
    splits: dict[str, int]
    paired: bool
    lesion_masks: bool = False
    graded: bool
    classes: LabelScale = ICDR
    count: int
    counts: list[int]
    candidates: list[int]
    passed: list[int] | None = None
    """The images that passed `filter`, before it rebalanced the grades."""
    rejections: dict[str, list[int]]
    first_failure_only: bool = False
    """Whether `rejections` counts a candidate only under the first filter that it failed."""
    skipped: dict[str, int] = {}
    """Reason -> count of the input files that `filter` could not use."""
    thresholds: dict[str, float]
    settings: SetSettings
    model: ModelLineage | None
    """None for another generator's images."""
    filter_model: FilterModelLineage | None = None
    earlier_filters: list[ModelReference] = []
    grader_checksums: list[str]
    """Every grader that selected among these images, and so must not evaluate them."""
    checked_against: CopyCheckRecord | None = None
    searched_data: list[str] = []
    """The checksums of the training data that a `filter --real` has verifiably searched."""
    copy_findings: list[CopyFinding] = []
    """Any finding blocks publication."""
    failed_evaluation: FailedEvaluation | None = None
    """It blocks a public release. A later evaluation clears only an inherited one."""
    fid_gate: FidGateResult | None = None
    license: str | None = None
    repo: str | None = None
    exported: bool = False
    """Whether `publish` wrote this directory."""


class ReportManifest(Manifest):
    """The output of `evaluate`, `sweep` or `benchmark`."""

    kind: Literal["report"] = "report"


class ExportManifest(Manifest):
    """A directory of PNG files, of `real` or of generated images."""

    kind: Literal["export"] = "export"
    real: bool


class CounterfactualManifest(Manifest):
    """One real image edited to every grade, with the grader's scores."""

    kind: Literal["counterfactual"] = "counterfactual"
    settings: dict[str, JsonValue]
    stage: float
    structure: bool
    source_score: float
    scores: list[float]
