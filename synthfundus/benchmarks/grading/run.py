"""`benchmark grading`: one classifier, trained for equal steps with and without synthetic data."""

import math
from collections.abc import Sequence

from ...config.overrides import Overrides
from ...config.recipe import Recipe
from ...datasets.prepared import PreparedDataset
from ...datasets.subsets import create_clinic_subset
from ...generation.results import record_grading
from ...generation.results_file import ClassifierSummary, GradingSummary, GradingTestSummary
from ...ingest.dataset_import import DataSource, LabelSource
from ...ingest.lookup import resolve_dataset
from ...model.checkpoint import read_model
from ...runtime.device import select_device, translate_out_of_memory
from ...runtime.errors import UserError
from ...runtime.grades import LabelScale
from ...runtime.paths import PathLike
from ...storage.checksums import compute_fingerprint
from ...storage.workspace import Workspace
from ...tasks.recipe_selection import get_required_resolutions, select_recipe
from ..report import open_report
from ..seeds import MIN_SEED_COUNT, validate_seed_count
from .classifier import HEAD_PENALTY, ClassifierConfig, ClassifierTrainer, TrainingMode
from .experiment import GradingExperiment
from .leakage import LeakageAudit
from .pools import REAL, SYNTHETIC, VALIDATION, PoolLoader
from .synthetic_source import SyntheticSource, is_shrunk
from .table import ArmComparison, plot_gains

PLOT_FILENAME = "gains.png"
DEFAULT_RATIOS = (0.25, 1.0, 4.0)
DEFAULT_BACKBONE = "resnet18.a1_in1k"
_DEFAULT_STEPS = {"frozen": 400, "partial": 300, "fine-tune": 1500}
_SHRUNK_STEPS = {"frozen": 60, "partial": 60, "fine-tune": 10}


class ClassifierRecord(ClassifierSummary):
    """Adds the input resolution `size`, and the head's L2 `penalty`."""

    pretrained: bool
    penalty: float
    size: int


class GradingTable(ArmComparison):
    """The content of `table.json`. `counts` has each pool's images per grade."""

    caveats: list[str]
    classifier: ClassifierRecord
    sources: list[str]
    classes: list[str]
    counts: dict[str, list[int]]


class GradingResult(GradingTable):
    """Adds the paths of the report and of the synthetic set."""

    path: str
    set: str


@translate_out_of_memory("choose a smaller --backbone")
def run_grading_benchmark(
    *sources: DataSource,
    synthetic: PathLike | None = None,
    model: PathLike | None = None,
    recipe: PathLike | None = None,
    from_: PathLike | None = None,
    minutes: float | None = None,
    settings: Overrides | None = None,
    n: int | None = None,
    no_filter: bool = False,
    tests: DataSource | Sequence[DataSource] = (),
    other_real: DataSource | Sequence[DataSource] = (),
    clinic: int | None = None,
    backbone: str | None = None,
    fine_tune: bool | None = None,
    partial: bool = False,
    steps: int | None = None,
    seeds: int = MIN_SEED_COUNT,
    ratios: Sequence[float] = (),
    labels: LabelSource | None = None,
    out: PathLike | None = None,
    workspace: PathLike | None = None,
) -> GradingResult:
    """Measure whether synthetic images improve a classifier of real photographs.

    Args:
        *sources: Prepared data, or directories of photographs. Default: the latest data.
        synthetic: An existing set, or another generator's images in one subdirectory per grade.
        model: A model to generate from. Default: the one trained on `sources`, else the latest.
        recipe: Train a model with this recipe first.
        from_: Fine-tune this model first.
        minutes: Time budget of that training.
        settings: Recipe overrides of that training.
        n: Number of images to generate. Default: 2,000.
        no_filter: Generate without the quality filters.
        tests: External test sets.
        other_real: Real data for control arms, in place of the synthetic images.
        clinic: Use only this many real images for training and validation.
        backbone: A timm model name.
        fine_tune: Train the whole backbone, or with False none of it. Default: True with CUDA.
        partial: Train only a ResNet's third stage. The default without CUDA or `backbone`.
        steps: Optimizer steps per arm.
        seeds: Training runs per arm.
        ratios: Synthetic images per real image, one arm each. Default: 0.25, 1 and 4.
        labels: A label table for `sources`.
        out: The report directory.
        workspace: The workspace directory.

    Returns:
        The `verdict`, its `caveats`, and the scores and gains of all `arms`.

    Raises:
        UserError: If options conflict, or a test eye leaks into any training data.
    """
    ratios = sorted(set(ratios)) or DEFAULT_RATIOS
    source = SyntheticSource(synthetic, model, recipe, from_, minutes, settings, n, no_filter)
    _validate_options(steps, seeds, ratios, clinic, source)
    mode = _select_training_mode(fine_tune, partial, backbone)
    storage = Workspace(workspace)
    config = select_recipe(recipe, False, None, {} if from_ else settings or {})
    dataset = resolve_dataset(storage, sources, get_required_resolutions(config), labels)
    if clinic is not None:
        dataset = create_clinic_subset(dataset, clinic, storage)
    model_path, images = (
        source.find_model(dataset, storage),
        source.open_set(dataset.classes, storage),
    )
    if recipe is None and model_path:
        config, _ = read_model(model_path)
    elif recipe is None and images and images.manifest and images.manifest.model:
        config = images.manifest.model.recipe

    # The real inputs load first, so that an invalid one fails before a generator is trained.
    trainer = _create_trainer(config, dataset.classes, backbone, mode, steps, storage)
    loader = PoolLoader(
        min(config.size, dataset.resolution), storage.cache_directory, dataset.classes
    )
    experiment = GradingExperiment.load(
        trainer, loader, dataset, _to_sequence(tests), _to_sequence(other_real), storage
    )
    if images is None:
        model_path = model_path or source.train_model(dataset, storage)
        images = source.generate_set(model_path, dataset.classes, storage)
    experiment.training_pools[SYNTHETIC] = loader.load_synthetic(images)
    audit = LeakageAudit(dataset, experiment.test_pools, storage, trainer.device_context)
    audit.check_pools(experiment.training_pools | {VALIDATION: experiment.validation_pool})
    caveats = audit.check_lineage(images.manifest, model_path)

    # Excludes `seeds` and `ratios`, so that raising them trains only the additional runs.
    inputs = [{name: p.fingerprint for name, p in experiment.all_pools.items()}, trainer.config]
    with open_report(storage, "grading", inputs, out) as report:
        comparison = experiment.run_arms(ratios, seeds, report.directory / "arms")
        table = _build_table(comparison, experiment, dataset, caveats, seeds)
        report.save(table, {PLOT_FILENAME: plot_gains(table)})
    run_fingerprint = compute_fingerprint([inputs, seeds, ratios])
    record_grading(images.path, run_fingerprint, _summarize_for_card(table, ratios, clinic))
    return {"path": str(report.directory), "set": str(images.path), **table}


def _validate_options(
    steps: int | None,
    seeds: int,
    ratios: Sequence[float],
    clinic: int | None,
    source: SyntheticSource,
) -> None:
    if steps is not None and steps < 2:
        raise UserError(f"--steps must be at least 2, because one arm has two phases, got {steps}.")
    validate_seed_count(seeds)
    for ratio in ratios:
        if not 0 < ratio < math.inf:
            raise UserError(f"--ratio must be positive and finite, got {ratio:g}.")
    if clinic and source.is_default:
        raise UserError("--clinic needs an explicit generator; add --from starter, or a --recipe.")


def _select_training_mode(
    fine_tune: bool | None, partial: bool, backbone: str | None
) -> TrainingMode:
    if fine_tune is not None:
        if partial:
            raise UserError("--partial cannot be combined with --fine-tune or --frozen.")
        return "fine-tune" if fine_tune else "frozen"
    if select_device().is_cuda and not partial:
        return "fine-tune"
    return "partial" if partial or backbone is None else "frozen"


def _to_sequence(sources: DataSource | Sequence[DataSource]) -> Sequence[DataSource]:
    return sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]


def _create_trainer(
    recipe: Recipe,
    classes: LabelScale,
    backbone: str | None,
    mode: TrainingMode,
    steps: int | None,
    workspace: Workspace,
) -> ClassifierTrainer:
    device_context, shrunk = select_device(recipe.precision), is_shrunk(recipe)
    default_backbone = recipe.grader.backbone.name if shrunk and recipe.grader else DEFAULT_BACKBONE
    config = ClassifierConfig(
        backbone=backbone or default_backbone,
        pretrained=recipe.pretrained or not shrunk,
        mode=mode,
        steps=steps or (_SHRUNK_STEPS if shrunk else _DEFAULT_STEPS)[mode],
        classes=classes,
    )
    workspace.cache_directory.mkdir(parents=True, exist_ok=True)
    return ClassifierTrainer(config, device_context, workspace.cache_directory)


def _build_table(
    comparison: ArmComparison,
    experiment: GradingExperiment,
    dataset: PreparedDataset,
    caveats: list[str],
    seed_count: int,
) -> GradingTable:
    config = experiment.trainer.config
    return {
        **comparison,
        "caveats": caveats,
        "classifier": ClassifierRecord(
            backbone=config.backbone,
            pretrained=config.pretrained,
            fine_tune=config.mode == "fine-tune",
            partial=config.mode == "partial",
            steps=config.steps,
            penalty=HEAD_PENALTY,
            size=experiment.validation_pool.dataset.resolution,
            seeds=seed_count,
        ),
        "sources": [source.name for source in dataset.manifest.sources],
        "classes": list(dataset.classes),
        "counts": experiment.count_grades(),
    }


def _summarize_for_card(
    table: GradingTable, ratios: Sequence[float], clinic: int | None
) -> GradingSummary:
    baseline, chosen = table["arms"][table["baseline"]], table["arms"][table["chosen"]]
    tests: dict[str, GradingTestSummary] = {
        name: {
            "count": sum(table["counts"][name]),
            "baseline": baseline["scores"][name]["qwk"]["value"],
            **gains["qwk"],
        }
        for name, gains in chosen["gains"].items()
    }
    return GradingSummary(
        baseline=table["baseline"],
        chosen=table["chosen"],
        caveats=table["caveats"],
        classifier=table["classifier"],
        sources=table["sources"],
        real_count=sum(table["counts"][REAL]),
        tests=tests,
        ratios=list(ratios),
        clinic=clinic,
    )
