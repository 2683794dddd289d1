"""`benchmark vessels` and `lesions`: one U-Net, trained on real, synthetic or mixed pairs."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ...config.components import SegmenterConfig
from ...config.effects import check_override_scope
from ...config.overrides import Overrides
from ...config.recipe import Recipe
from ...datasets.prepared import PreparedDataset
from ...generation.planning import validate_image_count
from ...ingest.dataset_import import DataSource
from ...ingest.lookup import is_trained_on, resolve_dataset
from ...model.checkpoint import Checkpoint, read_model
from ...model.lineage import list_unindexed_models
from ...model.lookup import resolve_model
from ...runtime.device import select_device, translate_out_of_memory
from ...runtime.errors import UserError
from ...runtime.logging import log_info
from ...runtime.paths import PathLike
from ...storage.manifests import ModelManifest
from ...storage.workspace import Workspace
from ...tasks.recipe_selection import get_required_resolutions, select_recipe
from ...tasks.request import run_training
from ..lookup import find_training_dataset
from ..report import open_report
from ..seeds import MIN_SEED_COUNT, validate_seed_count
from .datasets import check_test_leakage, read_annotated_images
from .experiment import SegmentationExperiment
from .table import ArmComparison, plot_scores
from .target import SegmentationTarget

_DEFAULT_STEPS = 1000
# Smaller pairs come from a smoke-test model, whose images no quality filter would accept.
_MIN_FILTERED_RESOLUTION = 256


class SegmentationTable(ArmComparison):
    """The content of `table.json`.

    Attributes:
        metric: The metric of the `gains`.
        labeller_sources: The sources whose masks trained the generator's own segmenter, if known.
        caveats: What could not be checked.
    """

    n: int
    filtered: bool
    steps: int | None
    seeds: int
    size: int
    test_sets: dict[str, int]
    metric: str
    labeller_sources: list[str] | None
    caveats: list[str]


class SegmentationResult(SegmentationTable):
    """Adds the path of the report."""

    path: str


@translate_out_of_memory("lower the segmenter's schedule.batch_size with --set")
def run_segmentation_benchmark(
    target: SegmentationTarget,
    /,
    *sources: DataSource,
    model: PathLike | None = None,
    recipe: PathLike | None = None,
    shrink: bool = False,
    n: int = 500,
    sizes: Sequence[int] = (),
    steps: int | None = None,
    seeds: int = MIN_SEED_COUNT,
    no_filter: bool = False,
    settings: Overrides | None = None,
    out: PathLike | None = None,
    workspace: PathLike | None = None,
) -> SegmentationResult:
    """Train a U-Net on real pairs, synthetic pairs, both, and model-labelled photographs.

    Args:
        *sources: Prepared data, or directories of images with such masks.
        model: A model that generates such masks. Default: the latest, else one is trained.
        recipe: The recipe whose segmenter every arm trains. Default: the model's.
        shrink: Scale that recipe down to a smoke test.
        n: Number of synthetic pairs, and of model-labelled photographs.
        sizes: Resolutions of the synthetic pairs, one arm each. Default: the model's.
        steps: Optimizer steps per arm.
        seeds: Training runs per arm, with seeds that count up from the recipe's.
        no_filter: Generate without the quality filters.
        settings: Recipe overrides.
        out: The report directory.
        workspace: The workspace directory.

    Returns:
        The scores of all `arms` by test set, and the `gains` from adding synthetic pairs.

    Raises:
        UserError: If the data or model has no masks, or the model was trained on a test image.
    """
    validate_image_count(n)
    validate_seed_count(seeds)
    storage, config = Workspace(workspace), select_recipe(recipe, shrink, None, settings or {})
    dataset = _resolve_annotated_dataset(storage, sources, config, target)
    if model:
        model_path: Path | None = resolve_model(storage, model)
    else:
        model_path = storage.find_matching(
            ModelManifest, lambda m: target.component in m.components
        )
    if model_path:
        check_override_scope(settings or {}, target.override_keys, "the model is already trained")
    else:
        log_info(f"No model in the workspace generates {target.name}, so one is trained first.")
        train = partial(run_training, recipe=recipe, shrink=shrink, settings=settings)
        model_path = Path(train(dataset.path, workspace=storage.root)["path"])
    model_recipe, manifest = read_model(model_path)
    if target.component not in manifest.components:
        raise UserError(
            f"The model {model_path} was trained without masks of {target.name}; give a --model "
            f"whose training data includes a source such as {target.example_source}."
        )
    log_info(f"Using the model {model_path}")
    if recipe is None and not shrink:
        config = model_recipe.with_overrides(settings or {})
    default_sizes = target.get_default_sizes(model_recipe)
    filtered = not no_filter and max(default_sizes) >= _MIN_FILTERED_RESOLUTION
    if not filtered:
        log_info("The synthetic pairs skip the quality filters.")

    resolution = target.get_resolution(config, dataset.resolution)
    experiment = SegmentationExperiment(
        target=target,
        checkpoint=Checkpoint(model_path, model_recipe, select_device(model_recipe.precision)),
        config=_resolve_segmenter_config(config, target.component, steps),
        seeds=range(config.seed, config.seed + seeds),
        resolution=resolution,
        training_images=read_annotated_images(dataset, target, resolution, "train", "validation"),
        test_images=read_annotated_images(dataset, target, resolution, "test"),
        control_dataset=find_training_dataset(storage, manifest, dataset) or dataset,
        image_count=n,
        filtered=filtered,
    )
    caveats = []
    if manifest.parents or not is_trained_on(manifest, dataset.manifest):
        check_test_leakage(experiment.checkpoint, experiment.test_images)
        if list_unindexed_models(manifest):
            caveats.append(
                "A published model has no copy index, so the test images were not searched for "
                "in all of the generator's training data; check the sources in its card."
            )

    # Excludes `sizes` and `seeds`, so that raising them trains only the additional runs.
    files = manifest.files, dataset.manifest.files, experiment.control_dataset.manifest.files
    inputs = [*files, experiment.config, resolution, config.seed, n, filtered]
    with open_report(storage, target.name, inputs, out) as report:
        table: SegmentationTable = {
            "n": n,
            "filtered": filtered,
            "steps": experiment.config.schedule.steps,
            "seeds": seeds,
            "size": resolution,
            "test_sets": {name: len(images) for name, images in experiment.test_images.items()},
            "metric": target.primary_metric,
            "labeller_sources": target.list_labeller_sources(manifest),
            "caveats": caveats,
            **experiment.run_arms(sorted(set(sizes) or default_sizes), report.directory),
        }
        report.save(table, {target.plot_filename: plot_scores(table, target)})
    return {"path": str(report.directory), **table}


def bind_target(target: SegmentationTarget) -> Callable[..., SegmentationResult]:
    """Return `run_segmentation_benchmark` for one kind of mask, with its options and docstring."""
    function = partial(run_segmentation_benchmark, target)
    function.__doc__ = run_segmentation_benchmark.__doc__
    return function


def _resolve_annotated_dataset(
    workspace: Workspace, sources: Sequence[DataSource], recipe: Recipe, target: SegmentationTarget
) -> PreparedDataset:
    if target.component not in recipe.component_names:
        raise UserError(f"--recipe {recipe.name} has no {target.component}; choose cpu or gpu.")
    dataset = resolve_dataset(workspace, sources, get_required_resolutions(recipe))
    counts = target.count_annotations(dataset.manifest)
    if not (counts.get("train") and counts.get("test")):
        raise UserError(
            f"{dataset.path} needs masks of {target.name} in its train and test splits; add a "
            f"source such as {target.example_source}."
        )
    return dataset


def _resolve_segmenter_config(recipe: Recipe, name: str, steps: int | None) -> SegmenterConfig:
    if steps is None:
        steps = recipe.get_component(name).schedule.steps or _DEFAULT_STEPS
    recipe = recipe.with_overrides({f"{name}.schedule.steps": steps})
    return recipe.get_component(name, SegmenterConfig)
