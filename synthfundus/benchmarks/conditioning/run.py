"""`benchmark conditioning`: the ordinal paper's Table 1, on the user's data and time budget."""

from typing import TypedDict

from ...config.effects import check_overrides_have_effect
from ...config.overrides import Overrides
from ...features.extractor import FeatureExtractor
from ...features.reference import ReferenceDataset
from ...ingest.dataset_import import DataSource, LabelSource
from ...ingest.lookup import resolve_dataset
from ...model.checkpoint import read_model
from ...runtime.device import select_device, translate_out_of_memory
from ...runtime.errors import UserError
from ...runtime.extractor_names import INCEPTION
from ...runtime.paths import PathLike
from ...storage.workspace import Workspace
from ...tasks.recipe_selection import adopt_classes, select_recipe
from ..report import open_report
from .contrasts import Contrast, VariantRow, compute_contrasts
from .scoring import VariantScorer
from .variants import VARIANTS, train_variants

_MIN_IMAGE_COUNT, _MAX_IMAGE_COUNT = 100, 100_000


class ConditioningTable(TypedDict):
    """The content of `table.json`. `real_qwk` is each evaluator's QWK on held-out real images."""

    n: int
    extractor: str
    steps: dict[str, int]
    real_qwk: dict[str, float | None]
    rows: list[VariantRow]
    contrasts: list[Contrast]


class ConditioningResult(ConditioningTable):
    """Adds the path of the report."""

    path: str


@translate_out_of_memory("lower batch_size with --set")
def run_conditioning_benchmark(
    *sources: DataSource,
    recipe: PathLike | None = None,
    shrink: bool = False,
    minutes: float | None = None,
    n: int = 1000,
    settings: Overrides | None = None,
    labels: LabelSource | None = None,
    extractor: str = INCEPTION,
    out: PathLike | None = None,
    workspace: PathLike | None = None,
) -> ConditioningResult:
    """Train and score each grade encoding, with and without structure conditioning.

    Args:
        *sources: Prepared data, or directories of photographs. Default: the latest data.
        recipe: The recipe that all variants share.
        shrink: Scale that recipe down to a smoke test.
        minutes: Time budget of each variant.
        n: Unfiltered images to score per row.
        settings: Recipe overrides.
        labels: A label table for `sources`.
        extractor: The feature extractor for FID, KID and the linear probe.
        out: The report directory.
        workspace: The workspace directory.

    Returns:
        The `rows` of the table, and the `contrasts` between ordinal and one-hot rows.

    Raises:
        UserError: If `n` is out of range, or the data cannot train the recipe.
    """
    if not _MIN_IMAGE_COUNT <= n <= _MAX_IMAGE_COUNT:
        raise UserError(
            f"--n must be between {_MIN_IMAGE_COUNT} and {_MAX_IMAGE_COUNT:,}, got {n}."
        )
    if varied_keys := {"denoiser.grade", "denoiser.structure"} & {*(settings or ())}:
        raise UserError(
            f"--set {min(varied_keys)} has no effect, as the variants set it; remove it."
        )
    overrides = {**(settings or {}), "denoiser.structure": True, "student": None}
    config = select_recipe(recipe, shrink, minutes, overrides).without_masks()
    config.check_severities(config.classes.grades)
    check_overrides_have_effect(settings or {}, *(x.apply_to(config) for x in VARIANTS))
    storage = Workspace(workspace)
    dataset = resolve_dataset(storage, sources, config.size, labels, classes=config.classes)
    config = adopt_classes(config, dataset)
    dataset.check_trainable(config.size, config.validation_fraction)
    reference = ReferenceDataset.open(dataset, config.size)
    feature_extractor = FeatureExtractor(extractor, select_device(config.precision))

    # Excludes `n` and `extractor`, so that changing them rescores the same models.
    inputs = [VARIANTS[0].apply_to(config).dump_effective(), dataset.manifest.files]
    with open_report(storage, "conditioning", inputs, out) as report:
        paths = train_variants(config, dataset, report.directory / "models")
        scorer = VariantScorer(
            reference, feature_extractor, n, storage, report.directory / "features"
        )
        rows = [
            scorer.score_variant(variant, path, guided)
            for variant, path in paths.items()
            for guided in ((False, True) if variant.structure else (False,))
        ]
        components = read_model(paths[VARIANTS[0]])[1].components
        table: ConditioningTable = {
            "n": n,
            "extractor": extractor,
            "steps": {name: component.steps for name, component in components.items()},
            "real_qwk": {
                "grader": components["grader"].validation_metrics["qwk"],
                "probe": scorer.compute_real_probe_qwk(),
            },
            "rows": rows,
            "contrasts": compute_contrasts(rows),
        }
        report.save(table)
    return {"path": str(report.directory), **table}
