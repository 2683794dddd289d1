"""`benchmark training`: the time that our denoiser needs to reach a stock U-Net's KID."""

import copy
import math
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

from ...config.schedule import ScheduleConfig
from ...datasets.prepared import PreparedDataset
from ...features.extractor import FeatureExtractor
from ...features.reference import ReferenceDataset
from ...ingest.dataset_import import DataSource
from ...ingest.lookup import resolve_reference_dataset
from ...model.checkpoint import Checkpoint, read_model
from ...model.lookup import resolve_model
from ...networks.conditioning import Denoiser
from ...networks.unet import UNetArchitecture
from ...runtime.device import select_device, translate_out_of_memory
from ...runtime.errors import UserError
from ...runtime.extractor_names import INCEPTION
from ...runtime.logging import log_info
from ...runtime.paths import PathLike
from ...runtime.profiling import record_timings
from ...runtime.seeding import fork_seeded_rng
from ...storage.atomic_io import load_or_compute_json
from ...storage.checksums import compute_fingerprint
from ...storage.workspace import Workspace
from ...tasks.components.denoiser import DenoiserTask
from ...tasks.context import TrainingContext
from ...tasks.registry import build_setup
from ...training.loop import TrainingRun, get_steps_key, train_network
from ..report import open_report
from .quality import QualityEvaluator, validate_sample_count
from .stock_unet import build_matching_stock_unet, count_parameters

# Ours trains for the stock network's time divided by each of these, until its KID is worse.
_TIME_DIVISORS = (2.1, 3, 4.2, 6)
_OVERRIDES = {
    "student": None,
    "denoiser.structure": False,
    "denoiser.grade": "equidistant",
    "denoiser.shape.shallow_head": False,
    "denoiser.cached_views": 2,
    "denoiser.schedule.steps": None,
    "denoiser.schedule.most_epochs": None,
    "denoiser.schedule.compile": False,
}


class TrainingArm(TypedDict):
    """One training run. `metrics` has its validation results and those of `QualityEvaluator`."""

    parameters: int
    steps: int
    seconds: float
    kid: float
    metrics: dict[str, float | None]


class TrainingSpeedTable(TypedDict):
    """The content of `table.json`."""

    n: int
    extractor: str
    hardware: str
    stock_rate: float
    arms: dict[str, TrainingArm]
    speedup: float | None


class TrainingSpeedResult(TrainingSpeedTable):
    """Adds the path of the report."""

    path: str


@translate_out_of_memory("use a model with a lower batch_size")
def run_training_benchmark(
    *,
    model: PathLike | None = None,
    real: DataSource | None = None,
    minutes: float = 24,
    stock_rate: float = 1e-3,
    n: int = 500,
    extractor: str = INCEPTION,
    out: PathLike | None = None,
    workspace: PathLike | None = None,
) -> TrainingSpeedResult:
    """Train a stock `UNet2DModel` with AdamW on a model's latents, and ours for less time.

    Args:
        model: Supplies the autoencoder and the recipe. Default: the latest, else the starter.
        real: The training and reference photographs. Default: the model's training data.
        minutes: Time budget of the stock network.
        stock_rate: Learning rate of the stock network.
        n: Images to score per network.
        extractor: The feature extractor for KID.
        out: The report directory.
        workspace: The workspace directory.

    Returns:
        The `arms`, and the `speedup`: the largest ratio of training times at which our KID was no
        worse, or None if it always was.

    Raises:
        UserError: If an option is out of range, or the model has no latent U-Net.
    """
    validate_sample_count(n)
    for option, value in (("--minutes", minutes), ("--stock-rate", stock_rate)):
        if not 0 < value < math.inf:
            raise UserError(f"{option} must be positive and finite, got {value:g}.")
    storage = Workspace(workspace)
    model_path = resolve_model(storage, model)
    recipe, manifest = read_model(model_path)
    if not isinstance(recipe.denoiser.shape, UNetArchitecture) or recipe.autoencoder is None:
        raise UserError(f"--model {model_path} has no latent U-Net; use the cpu or gpu recipe.")
    recipe = recipe.without_masks().with_overrides(_OVERRIDES)
    device_context = select_device(recipe.precision)
    dataset = resolve_reference_dataset(storage, real, recipe.size, manifest)
    if recipe.is_graded:
        recipe.classes.check_matches(dataset.classes, dataset.path)
    reference = ReferenceDataset.open(dataset, recipe.size, recipe.is_graded)
    dataset.check_trainable(recipe.size, recipe.validation_fraction, recipe.is_graded)
    evaluator = QualityEvaluator(reference, FeatureExtractor(extractor, device_context), storage)

    inputs = [manifest.files, dataset.manifest.files, n, extractor, str(device_context)]
    with (
        open_report(storage, "training", inputs, out) as report,
        tempfile.TemporaryDirectory(dir=report.directory) as temporary_directory,
    ):
        checkpoint = Checkpoint(Path(temporary_directory), recipe, device_context)
        autoencoder_path = replace(checkpoint, path=model_path).get_tensor_path("autoencoder")
        shutil.copyfile(autoencoder_path, checkpoint.get_tensor_path("autoencoder"))
        task = _build_task(checkpoint, dataset)
        trainer = _ArmTrainer(checkpoint, task, evaluator, n, report.directory / "arms")
        arms = trainer.run_arms(60 * minutes, stock_rate)
        stock, *our_arms = arms.values()
        ratios = [
            stock["seconds"] / arm["seconds"] for arm in our_arms if arm["kid"] <= stock["kid"]
        ]
        table: TrainingSpeedTable = {
            "n": n,
            "extractor": extractor,
            "hardware": str(device_context),
            "stock_rate": stock_rate,
            "arms": arms,
            "speedup": round(max(ratios), 2) if ratios else None,
        }
        report.save(table)
    return {"path": str(report.directory), **table}


def _create_run(checkpoint: Checkpoint, name: str) -> TrainingRun:
    seed, device_context = checkpoint.recipe.seed, checkpoint.device_context
    return TrainingRun.without_budget(checkpoint.path / name, seed, device_context)


def _build_task(checkpoint: Checkpoint, dataset: PreparedDataset) -> DenoiserTask:
    context = TrainingContext.open(checkpoint, _create_run(checkpoint, "latents"), dataset)
    task = build_setup(context, "denoiser", deadline=0).task
    assert isinstance(task, DenoiserTask)
    return task


@dataclass(frozen=True)
class _ArmTrainer:
    checkpoint: Checkpoint
    task: DenoiserTask
    evaluator: QualityEvaluator
    image_count: int
    cache_directory: Path

    def run_arms(self, stock_seconds: float, stock_rate: float) -> dict[str, TrainingArm]:
        recipe, denoiser = self.checkpoint.recipe, self.task.generator.denoiser
        architecture, schedule = recipe.denoiser.shape, recipe.denoiser.schedule
        assert isinstance(architecture, UNetArchitecture)
        with fork_seeded_rng(recipe.seed, "stock"):
            stock = build_matching_stock_unet(architecture, denoiser)
        self.checkpoint.device_context.prepare_for_inference(stock)
        adamw = schedule.model_copy(update={"optimizer": "adamw", "learning_rate": stock_rate})
        arms = {"stock": self._run_arm("stock", stock, adamw, stock_seconds)}
        for divisor in _TIME_DIVISORS:
            name = f"ours-{divisor}"
            arms[name] = self._run_arm(name, denoiser, schedule, stock_seconds / divisor)
            if arms[name]["kid"] > arms["stock"]["kid"]:
                break
        return arms

    def _run_arm(
        self, name: str, initial_network: Denoiser, schedule: ScheduleConfig, seconds: float
    ) -> TrainingArm:
        def train_and_score() -> TrainingArm:
            log_info(f"Training {name} for {seconds / 60:.3g} minutes")
            network, run = copy.deepcopy(initial_network), _create_run(self.checkpoint, name)
            with record_timings() as timings:
                validation = train_network("denoiser", network, self.task, schedule, run, seconds)
            generator = replace(self.task.generator, denoiser=network)
            quality = self.evaluator(generator, self.image_count, 0)
            step_seconds = timings[get_steps_key("denoiser")]
            return {
                "parameters": count_parameters(network),
                "steps": len(step_seconds),
                "seconds": sum(step_seconds),
                "kid": quality.pop("kid"),
                "metrics": {**validation, **quality},
            }

        key = compute_fingerprint([schedule, seconds, name == "stock"])[:12]
        path = self.cache_directory / f"{key}.json"
        return load_or_compute_json(path, TrainingArm, train_and_score)
