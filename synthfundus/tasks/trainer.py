"""Trains every component of a recipe in order, resuming where an earlier run stopped."""

import gc
import shutil
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from ..config.recipe import Recipe
from ..datasets.prepared import PreparedDataset
from ..model.card import finalize_model
from ..model.checkpoint import Checkpoint
from ..model.components import load_denoiser
from ..model.lineage import list_child_parents
from ..networks.backbones import build_backbone
from ..runtime import distributed
from ..runtime.device import select_device, translate_out_of_memory
from ..runtime.errors import UserError
from ..runtime.logging import log_info
from ..runtime.profiling import time_section
from ..storage.atomic_io import read_json, write_atomically, write_json, write_text
from ..storage.checksums import compute_fingerprint
from ..storage.manifests import ComponentRecord, ManifestHeader, ModelManifest, TrainingData
from ..storage.outputs import lock_output_directory, read_manifest, verify_files
from ..storage.recipe_files import RECIPE_FILENAME
from ..storage.starter import STARTER_DIRECTORY
from ..storage.tensor_io import save_tensors
from ..training.loop import TrainingRun, get_steps_key, train_network
from ..training.time_budget import TimeBudget
from .calibration import calibrate_filters, estimate_calibration_seconds
from .context import CALIBRATION_SECTION, TrainingContext
from .fine_tuning import BaseCheckpoint, check_dataset, list_trained_specs
from .model_labels import label_ungraded_images
from .registry import list_backbones, list_specs
from .results import TrainingResult
from .spec import ComponentSpec

# The subdirectory of a model that holds checkpoints, caches and logs.
RUN_DIRECTORY = "training"
OUT_OF_MEMORY_REMEDY = "lower batch_size with --set, or choose smaller networks"
# Schedule keys that affect only how a step is executed, with their defaults.
_EXECUTION_DEFAULTS = {"compile": False, "accumulation_steps": 1}


@translate_out_of_memory(OUT_OF_MEMORY_REMEDY)
def train_model(
    recipe: Recipe,
    dataset: PreparedDataset,
    directory: Path,
    only: Sequence[str] = (),
    shared_directory: Path | None = None,
    base_checkpoint: BaseCheckpoint | None = None,
) -> TrainingResult:
    """Train, resume or reuse the model in `directory`.

    Args:
        recipe: The resolved recipe.
        dataset: The training data.
        directory: The model directory.
        only: The components to train now; all by default.
        shared_directory: A model of the same data whose components before the denoiser are copied.
        base_checkpoint: The model to fine-tune.

    Raises:
        UserError: If the data is insufficient, `directory` holds another output, a component of
            `only` lacks a dependency, or training diverges or runs out of GPU memory.
    """
    device_context, start_time = select_device(recipe.precision), time.monotonic()
    check_dataset(recipe, dataset, base_checkpoint)
    checkpoint = Checkpoint(directory, recipe, device_context)
    first_backbone_user = "grader" if recipe.is_graded else "denoiser"
    if not base_checkpoint and not checkpoint.has_tensors(first_backbone_user):
        # A failed download must come before the lock, so that the same --out can be retried.
        for backbone in list_backbones(recipe):
            build_backbone(backbone, recipe.pretrained)
    fingerprint = compute_run_fingerprint(recipe, dataset, base_checkpoint)
    lock = lock_output_directory(directory, "model", fingerprint)
    with distributed.enter_on_main_process(lock) as header:
        if header.complete:
            manifest = distributed.run_on_main_process(partial(_reuse_model, directory, dataset))
        else:
            log_info(f"Training the {recipe.name} recipe ({device_context}) in {directory}")
            schedules = [recipe.get_component(name).schedule for name in recipe.component_names]
            if all(schedule.steps or schedule.epochs for schedule in schedules):
                log_info("The recipe fixes its step counts; only --minutes sets a time budget")
            run_directory = directory / RUN_DIRECTORY
            time_budget = TimeBudget(
                run_directory / "budget.json", recipe.total_minutes, start_time
            )
            run = TrainingRun(run_directory, recipe.seed, device_context, time_budget)
            if shared_directory:
                names = recipe.component_names
                _copy_components(shared_directory, checkpoint, names[: names.index("denoiser")])
            context = open_training_context(checkpoint, run, dataset, base_checkpoint)
            _train_pending_components(context, only or recipe.component_names)
            if waiting := [x for x in recipe.component_names if not checkpoint.has_tensors(x)]:
                return {"path": str(directory), "complete": False, "waiting": waiting}
            finalize = partial(_finalize_training, context, header, base_checkpoint)
            manifest = distributed.run_on_main_process(finalize)
            del context, finalize
        gc.collect()  # Unmaps the caches: Windows cannot delete a memory-mapped file.
        distributed.run_on_main_process(partial(_delete_caches, directory))
    return _summarize_model(directory, manifest)


def compute_run_fingerprint(
    recipe: Recipe, dataset: PreparedDataset, base_checkpoint: BaseCheckpoint | None = None
) -> str:
    """Return the hash of a run's inputs, except the settings that may change on a resume."""
    recipe = recipe.with_overrides(
        {f"{name}.schedule": _EXECUTION_DEFAULTS for name in recipe.component_names}
    )
    base_files = [base_checkpoint.manifest.files] if base_checkpoint else []
    return compute_fingerprint([recipe.dump_effective(), dataset.manifest.files, *base_files])


def open_training_context(
    checkpoint: Checkpoint, run: TrainingRun, dataset: PreparedDataset, base: BaseCheckpoint | None
) -> TrainingContext:
    """Return the run's context, after copying the components that it does not train."""
    trained_names = {spec.name for spec in list_trained_specs(checkpoint.recipe, base)}
    if frozen_names := [x for x in checkpoint.recipe.component_names if x not in trained_names]:
        source = base.path if base else STARTER_DIRECTORY
        distributed.run_on_main_process(partial(_copy_components, source, checkpoint, frozen_names))
    if base is None:
        return TrainingContext.open(checkpoint, run, dataset)
    base_checkpoint = Checkpoint(base.path, base.recipe, run.device_context)
    context = TrainingContext.open(checkpoint, run, dataset, base_checkpoint)
    return label_ungraded_images(context, base.manifest) if base.keeps_grader else context


def _train_pending_components(context: TrainingContext, names: Sequence[str]) -> None:
    """Train those of `names` that have no weights yet, each in its share of the remaining time.

    Raises:
        UserError: If a component depends on one that is neither trained nor in `names`.
    """
    recipe, calibration_seconds = context.recipe, None
    specs = list_specs(recipe)
    shares = [recipe.get_component(spec.name).schedule.share for spec in specs]

    def is_pending(name: str) -> bool:
        return name in recipe.component_names and not context.checkpoint.has_tensors(name)

    for index, spec in enumerate(specs):
        if spec.name not in names or not is_pending(spec.name):
            continue
        if dependency := next(filter(is_pending, spec.dependencies), None):
            raise UserError(
                f"The {spec.name} needs the {dependency}; train that first, or remove --only."
            )
        if spec.uses_mask_labels:  # Labelling is slow, and no single share should pay for it.
            context.load_labelled_splits()
        if calibration_seconds is None:
            calibration_seconds = estimate_calibration_seconds(context)
        available = max(context.run.time_budget.get_remaining_seconds() - calibration_seconds, 0)
        deadline = time.monotonic() + available * shares[index] / sum(shares[index:])
        train_component(context, spec, deadline)


def train_component(context: TrainingContext, spec: ComponentSpec, deadline: float) -> None:
    """Train one component until the `time.monotonic()` value `deadline`, and save its weights."""
    name, run, setup = spec.name, context.run, spec.build_setup(context, deadline)
    schedule, steps_key = context.recipe.get_component(name).schedule, get_steps_key(name)
    epoch_size = setup.epoch_size or len(context.splits.train)
    if not schedule.steps and (step_count := schedule.get_fixed_step_count(epoch_size)):
        run.time_budget.fix_count(steps_key, step_count)
    seconds = deadline - time.monotonic()
    metrics = train_network(name, setup.network, setup.task, schedule, run, seconds, epoch_size)
    network = setup.saved_network or setup.network
    record = ComponentRecord(
        parameter_count=sum(parameter.numel() for parameter in network.parameters()),
        steps=schedule.steps or run.time_budget.counts[steps_key],
        validation_metrics=metrics,
    )
    distributed.run_on_main_process(partial(write_json, run.directory / f"{name}.json", record))
    # The weights are written last, because their file marks the component as trained.
    weights_path = context.checkpoint.get_tensor_path(name)
    distributed.run_on_main_process(partial(save_tensors, weights_path, network.state_dict()))
    run.time_budget.save()
    summary = ", ".join(f"{key} {value:.4g}" for key, value in metrics.items() if value is not None)
    log_info(f"Trained the {name} for {record.steps:,} steps" + (f": {summary}" if summary else ""))


def _copy_components(source_directory: Path, checkpoint: Checkpoint, names: Sequence[str]) -> None:
    records = read_manifest(source_directory, ModelManifest).components
    for name in names:
        record = records[name].model_copy(update={"borrowed": True})
        write_json(checkpoint.path / RUN_DIRECTORY / f"{name}.json", record)
        weights_path = checkpoint.get_tensor_path(name)
        with write_atomically(weights_path) as temporary_path:
            shutil.copyfile(source_directory / weights_path.name, temporary_path)


def _reuse_model(directory: Path, dataset: PreparedDataset) -> ModelManifest:
    manifest = read_manifest(directory, ModelManifest)
    verify_files(directory, manifest)
    log_info(f"{directory} is already trained")
    if manifest.data.sources == dataset.manifest.sources:
        return manifest
    # The same photographs were prepared again with corrected terms.
    data = manifest.data.model_copy(update={"sources": dataset.manifest.sources})
    return finalize_model(directory, manifest, manifest.model_copy(update={"data": data}))


def _finalize_training(
    context: TrainingContext, header: ManifestHeader, base: BaseCheckpoint | None
) -> ModelManifest:
    """Calibrate the filters, and write the resolved recipe, the card and the manifest."""
    run, data_manifest = context.run, context.dataset.manifest
    with time_section(CALIBRATION_SECTION):
        calibration, pair_calibration = calibrate_filters(context)
    recipe = context.recipe.with_overrides(run.time_budget.counts)
    splits = context.annotated_splits or context.splits
    training_counts, validation_counts = (
        torch.bincount(split.select_graded().grades, minlength=len(recipe.classes)).tolist()
        for split in splits
    )
    manifest = ModelManifest(
        recipe=recipe,
        data=TrainingData(
            checksum=compute_fingerprint(data_manifest.files),
            source_digest=data_manifest.source_digest,
            sources=data_manifest.sources,
            training_counts=training_counts,
            validation_counts=validation_counts,
            ungraded_counts=[len(split) - len(split.select_graded()) for split in splits],
        ),
        pretrained=sorted({x.name for x in list_backbones(recipe) if recipe.pretrained}),
        margins=_read_grade_positions(context.checkpoint),
        minutes=round(run.time_budget.get_elapsed_seconds() / 60, 1),
        hardware=str(run.device_context),
        components={
            name: ComponentRecord.model_validate(read_json(run.directory / f"{name}.json"))
            for name in recipe.component_names
        },
        thresholds=calibration.thresholds,
        audit=calibration.audit,
        pairs=pair_calibration,
        parents=list_child_parents(base.manifest) if base else [],
    )
    write_text(context.checkpoint.path / RECIPE_FILENAME, recipe.to_yaml())
    return finalize_model(context.checkpoint.path, header, manifest)


def _read_grade_positions(checkpoint: Checkpoint) -> list[float] | None:
    """Return each grade's position relative to grade 0, if the ordinal margins are learned."""
    if checkpoint.recipe.denoiser.grade != "learned":
        return None
    margins = load_denoiser(checkpoint).margins
    assert margins is not None
    positions = margins.compute_positions()
    return [round(position, 3) for position in (positions - positions[0]).tolist()]


def _delete_caches(directory: Path) -> None:
    """Delete the checkpoints and caches, which include the decoded photographs."""
    for pattern in ("*.safetensors", "*.cache.*", ".*.tmp"):
        for path in (directory / RUN_DIRECTORY).glob(pattern):
            path.unlink()


def _summarize_model(directory: Path, manifest: ModelManifest) -> TrainingResult:
    content = manifest.model_dump(mode="json")
    return {
        "path": str(directory),
        "complete": True,
        "minutes": manifest.minutes,
        "hardware": manifest.hardware,
        "parts": content["components"],
        "margins": manifest.margins,
        "thresholds": manifest.thresholds,
        "audit": content["audit"],
        "pairs": content["pairs"],
    }
