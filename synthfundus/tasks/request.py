"""Resolves the options of `train` to a recipe, a dataset and an output directory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ..config.effects import check_overrides_have_effect
from ..config.overrides import Overrides
from ..config.recipe import Recipe
from ..datasets.prepared import PreparedDataset
from ..ingest.dataset_import import DataSource, LabelSource
from ..ingest.lookup import resolve_dataset
from ..model.lookup import resolve_model
from ..runtime import distributed
from ..runtime.errors import UserError
from ..runtime.paths import PathLike
from ..storage.workspace import Workspace
from .fine_tuning import BaseCheckpoint, list_trained_specs
from .preflight import needs_preflight, run_preflight
from .recipe_selection import (
    adopt_classes,
    apply_recipe_options,
    get_required_resolutions,
    resolve_recipe,
    select_recipe,
)
from .results import TrainingResult
from .trainer import compute_run_fingerprint, train_model


@dataclass(frozen=True)
class TrainingRequest:
    """The resolved inputs of a training run."""

    recipe: Recipe
    dataset: PreparedDataset
    base_checkpoint: BaseCheckpoint | None
    only: Sequence[str]
    workspace: Workspace

    def train(self, out: PathLike | None) -> TrainingResult:
        """Train in `out`, by default a workspace directory named after the run's fingerprint."""
        recipe, dataset, base = self.recipe, self.dataset, self.base_checkpoint
        name = f"{recipe.name}-{compute_run_fingerprint(recipe, dataset, base)[:8]}"
        directory = self.workspace.get_output_directory("model", name, out)
        is_new = distributed.run_on_main_process(lambda: not any(directory.glob("*")))
        if is_new and needs_preflight(recipe, dataset.get_split_size(), base):
            run_preflight(recipe, dataset, base, self.workspace.cache_directory)
        return train_model(recipe, dataset, directory, self.only, base_checkpoint=base)


def resolve_request(
    sources: Sequence[DataSource],
    workspace: Workspace,
    *,
    recipe: PathLike | None = None,
    from_: PathLike | None = None,
    shrink: bool = False,
    minutes: float | None = None,
    only: Sequence[str] = (),
    settings: Overrides | None = None,
    labels: LabelSource | None = None,
    set_latest_data: bool = False,
) -> TrainingRequest:
    """Validate the options of `synthfundus.train`, and prepare `sources` if they are raw.

    With `set_latest_data`, the dataset becomes the workspace's latest.

    Raises:
        UserError: If an option is invalid or has no effect, or the data does not suit the recipe.
    """
    base = None
    if from_ is None:
        selected = select_recipe(recipe, shrink, minutes, settings or {})
    elif recipe or shrink:
        raise UserError("--from uses the base model's recipe; remove --recipe and --shrink.")
    else:
        path = distributed.run_on_main_process(partial(resolve_model, workspace, from_))
        base = BaseCheckpoint.open(path)
        selected = apply_recipe_options(base.build_fine_tuning_recipe(), minutes, settings or {})
        base.check_compatible(selected)
    only = [only] if isinstance(only, str) else only
    _check_component_names(only, selected)
    resolutions = get_required_resolutions(selected)
    dataset = distributed.run_on_main_process(
        partial(
            resolve_dataset,
            workspace,
            sources,
            resolutions,
            labels,
            classes=selected.classes,
            set_latest=set_latest_data,
            keep_unlabelled=base is not None,
        )
    )
    resolved = adopt_classes(selected, dataset) if base else resolve_recipe(selected, dataset)
    if "classes" in (settings or {}):
        selected.classes.check_matches(resolved.classes, dataset.path)
    if base:
        base.check_classes(resolved, dataset)
        base = base.select_grader_policy(resolved, dataset)
    _check_component_names(only, resolved)
    trained_names = {spec.name for spec in list_trained_specs(resolved, base)}
    frozen_names = [name for name in resolved.component_names if name not in trained_names]
    check_overrides_have_effect(settings or {}, resolved, frozen_names=frozen_names)
    return TrainingRequest(resolved, dataset, base, only, workspace)


def run_training(
    *sources: DataSource,
    recipe: PathLike | None = None,
    from_: PathLike | None = None,
    shrink: bool = False,
    minutes: float | None = None,
    settings: Overrides | None = None,
    out: PathLike | None = None,
    workspace: PathLike | None = None,
) -> TrainingResult:
    """Train a whole model on behalf of a benchmark; see `synthfundus.train` for the parameters."""
    request = resolve_request(
        sources,
        Workspace(workspace),
        recipe=recipe,
        from_=from_,
        shrink=shrink,
        minutes=minutes,
        settings=settings,
    )
    return request.train(out)


def _check_component_names(names: Sequence[str], recipe: Recipe) -> None:
    if unknown := [name for name in names if name not in recipe.component_names]:
        choices = ", ".join(recipe.component_names)
        raise UserError(f"--only must be one of {choices}, got {unknown[0]!r}.")
