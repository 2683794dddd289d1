"""The dictionaries that `train` returns."""

from typing import NotRequired, TypedDict, final


class ComponentResult(TypedDict):
    """One trained network. `borrowed` means that its weights were copied from another model."""

    parameter_count: int
    steps: int
    validation_metrics: dict[str, float | None]
    borrowed: bool


class AuditRow(TypedDict):
    """The fraction of `count` clean or corrupted held-out examples that each filter rejected."""

    count: int
    rejected: dict[str, float]


class MaskSummary(TypedDict):
    """The origin of the vessel masks that a pair model trained on."""

    annotated: int
    model_labelled: int
    sources: list[str]


class PairResult(TypedDict):
    """The calibration of the pair filters."""

    thresholds: dict[str, float]
    audit: dict[str, AuditRow]
    masks: MaskSummary


@final
class TrainingResult(TypedDict):
    """A model directory. An incomplete one has `waiting`, and a complete one the other keys."""

    path: str
    complete: bool
    waiting: NotRequired[list[str]]
    minutes: NotRequired[float]
    hardware: NotRequired[str]
    parts: NotRequired[dict[str, ComponentResult]]
    margins: NotRequired[list[float] | None]
    thresholds: NotRequired[dict[str, float]]
    audit: NotRequired[dict[str, AuditRow]]
    pairs: NotRequired[PairResult | None]


class ComponentEstimate(TypedDict):
    """The planned step count of one network and the measured duration of a step."""

    steps: int
    seconds_per_step: float


@final
class TrainingEstimate(TypedDict):
    """The cost of a run. Memory is the peak of one rank.

    `required_minutes` is a sufficient budget if that of a fine-tuning run is too short, else None.
    """

    dry_run: bool
    hardware: str
    ranks: int
    minutes: float
    parts: dict[str, ComponentEstimate]
    required_minutes: int | None
    disk_bytes: int
    memory_bytes: int
    gpu_memory_bytes: int
