"""The `train` command."""

from collections.abc import Sequence
from pathlib import Path

from ..config.overrides import Overrides
from ..ingest.dataset_import import DataSource, LabelSource
from ..runtime import distributed
from ..runtime.device_choice import apply_device_argument
from ..runtime.errors import UserError
from ..runtime.paths import PathLike
from ..storage.workspace import Workspace
from ..tasks.dry_run import estimate_training
from ..tasks.request import resolve_request
from ..tasks.results import TrainingEstimate, TrainingResult


@apply_device_argument
def train(
    *sources: DataSource,
    recipe: PathLike | None = None,
    from_: PathLike | None = None,
    shrink: bool = False,
    minutes: float | None = None,
    only: Sequence[str] = (),
    settings: Overrides | None = None,
    labels: LabelSource | None = None,
    dry_run: bool = False,
    device: str | None = None,
    out: PathLike | None = None,
    workspace: PathLike | None = None,
) -> TrainingResult | TrainingEstimate:
    """Train a generator and calibrate its filters. The same call resumes an interrupted run.

    Args:
        *sources: Sources as `prepare` takes them, or one prepared dataset; by default the latest.
        recipe: A bundled recipe's name or a YAML file; by default `gpu` with CUDA, else `cpu`.
        from_: A model to fine-tune: "starter", a directory, a workspace name or a Hub id.
        shrink: Apply the recipe's `shrunk` section, which trains in seconds.
        minutes: A time budget that replaces the recipe's step counts.
        only: The components to train now; by default all.
        settings: Recipe overrides by dotted key, such as `{"sampling.steps": 8}`.
        labels: A label table or DataFrame for raw `sources`.
        dry_run: Estimate the run's cost instead of training.
        device: "auto", "cpu", "cuda" or "cuda:N". By default CUDA if there is a GPU.
        out: The model directory; by default one in the workspace.
        workspace: The workspace directory.

    Returns:
        The model's `path`, metrics and filter thresholds or, from a dry run, the estimated
        `minutes`, `memory_bytes`, `gpu_memory_bytes` and `disk_bytes`.

    Raises:
        UserError: If an option is invalid, the data is insufficient or training diverges.
    """
    if dry_run and only:
        raise UserError("--dry-run estimates the whole run; remove --only.")
    with distributed.join_process_group():
        request = resolve_request(
            sources,
            Workspace(workspace),
            recipe=recipe,
            from_=from_,
            shrink=shrink,
            minutes=minutes,
            only=only,
            settings=settings,
            labels=labels,
            set_latest_data=not dry_run,
        )
        if dry_run:
            cache_directory = request.workspace.cache_directory
            return estimate_training(
                request.recipe, request.dataset, cache_directory, request.base_checkpoint
            )
        result = request.train(out)
        if result["complete"]:
            directory = Path(result["path"])
            distributed.run_on_main_process(
                lambda: request.workspace.set_latest("model", directory)
            )
        return result
