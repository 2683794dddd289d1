"""The source of the benchmark's synthetic images: a set, a model, or a training run."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...config.overrides import Overrides
from ...config.recipe import Recipe
from ...datasets.prepared import PreparedDataset
from ...datasets.sources import ImageSource
from ...generation.job import GenerationJob, GenerationOptions
from ...generation.planning import validate_image_count
from ...ingest.directory_source import open_image_source
from ...ingest.lookup import is_trained_on
from ...model.checkpoint import read_model
from ...model.lookup import resolve_model
from ...runtime.errors import UserError
from ...runtime.grades import LabelScale
from ...runtime.logging import log_info
from ...runtime.paths import PathLike
from ...storage.manifests import ModelManifest
from ...storage.workspace import Workspace
from ...tasks.request import run_training

_DEFAULT_IMAGE_COUNT, _SHRUNK_IMAGE_COUNT = 2000, 100
_MIN_FULL_RESOLUTION = 128


def is_shrunk(recipe: Recipe) -> bool:
    """Return whether `recipe` is a smoke-test size, whose images no quality filter would accept."""
    return recipe.size < _MIN_FULL_RESOLUTION


@dataclass(frozen=True)
class SyntheticSource:
    """The options of `run_grading_benchmark` that select the synthetic images.

    Raises:
        UserError: On construction, if options conflict.
    """

    synthetic: PathLike | None
    model: PathLike | None
    recipe: PathLike | None
    from_: PathLike | None
    minutes: float | None
    settings: Overrides | None
    n: int | None
    no_filter: bool

    def __post_init__(self) -> None:
        if self.n is not None:
            validate_image_count(self.n)
        if self.synthetic and (self.model or self.n or self.no_filter or self._requires_training):
            raise UserError(
                "--synthetic names an existing set, so it cannot be combined with --model, --from, "
                "--minutes, --set, --n or --no-filter."
            )
        if self.model and self._requires_training:
            raise UserError(
                "--model names a trained model, so it cannot be combined with --from, --minutes "
                "or --set."
            )

    @property
    def is_default(self) -> bool:
        """Whether no option names a set, a model or a training run."""
        return not (self.synthetic or self.model or self.recipe or self._requires_training)

    @property
    def _requires_training(self) -> bool:
        return bool(self.from_ or self.minutes or self.settings)

    def find_model(self, dataset: PreparedDataset, workspace: Workspace) -> Path | None:
        """Return the existing model to sample from, or None if there is a set or a training run."""
        if not self.is_default:
            return resolve_model(workspace, self.model) if self.model else None
        predicate = partial(is_trained_on, data=dataset.manifest)
        return workspace.find_matching(ModelManifest, predicate) or resolve_model(workspace, None)

    def open_set(self, classes: LabelScale, workspace: Workspace) -> ImageSource | None:
        """Return the set that `synthetic` names, if any."""
        if not self.synthetic:
            return None
        return open_image_source(
            workspace.find_output("set", self.synthetic), None, lambda: classes
        )

    def train_model(self, dataset: PreparedDataset, workspace: Workspace) -> Path:
        """Train in the workspace's cache, so that the model does not become the latest."""
        result = run_training(
            dataset.path,
            recipe=self.recipe,
            from_=resolve_model(workspace, self.from_) if self.from_ else None,
            minutes=self.minutes,
            settings=self.settings,
            workspace=workspace.cache_directory,
        )
        return Path(result["path"])

    def generate_set(
        self, model_path: Path, classes: LabelScale, workspace: Workspace
    ) -> ImageSource:
        """Generate a balanced set in the workspace's cache, so that it is not the latest."""
        log_info(f"Using the model {model_path}")
        recipe, _ = read_model(model_path)
        recipe.check_severities(classes.grades)
        classes.check_matches(recipe.classes, f"The model {model_path}")
        if is_shrunk(recipe):
            log_info("The synthetic images skip the quality filters.")
        options = GenerationOptions(
            model=model_path,
            n=self.n or (_SHRUNK_IMAGE_COUNT if is_shrunk(recipe) else _DEFAULT_IMAGE_COUNT),
            no_filter=self.no_filter or is_shrunk(recipe),
        )
        job = GenerationJob.resolve(options, Workspace(workspace.cache_directory))
        return open_image_source(job.run().directory)
