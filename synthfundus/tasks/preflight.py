"""A short test run before a long one, so that a crash or a useless budget shows at the start."""

from pathlib import Path

from ..config.recipe import Recipe
from ..datasets.prepared import PreparedDataset
from ..runtime.errors import UserError
from ..runtime.logging import log_info
from ..training.loop import get_steps_key
from .dry_run import estimate_training
from .fine_tuning import BaseCheckpoint, list_trained_specs

_LONG_RUN_MINUTES = 10
# A recipe with fixed step counts has no duration, so the pixels in all its batches stand in for
# one. Two CPU cores train on roughly this many in ten minutes.
_LONG_RUN_PIXELS = 5e8


def needs_preflight(recipe: Recipe, train_count: int, base: BaseCheckpoint | None) -> bool:
    """Return whether a run may take over ten minutes, or fine-tunes within a time budget."""
    pixel_count = 0
    for spec in list_trained_specs(recipe, base):
        schedule = recipe.get_component(spec.name).schedule
        step_count = schedule.get_fixed_step_count(train_count)
        if step_count is None and (base or recipe.total_minutes > _LONG_RUN_MINUTES):
            return True
        if step_count and get_steps_key(spec.name) in recipe.budgeted_keys:
            pixel_count += step_count * schedule.batch_size * recipe.size**2
    return pixel_count > _LONG_RUN_PIXELS


def run_preflight(
    recipe: Recipe, dataset: PreparedDataset, base: BaseCheckpoint | None, cache_directory: Path
) -> None:
    """Take a few steps of every component and calibrate the filters, in a temporary directory.

    Raises:
        UserError: If a component fails, or a fine-tuning budget allows too few steps.
    """
    # Compilation takes minutes, and cannot fail a run because it falls back to eager mode.
    eager = {f"{name}.schedule.compile": False for name in recipe.component_names}
    estimate = estimate_training(recipe.with_overrides(eager), dataset, cache_directory, base)
    if minutes := estimate["required_minutes"]:
        steps = ", ".join(f"{name} {x['steps']:,}" for name, x in estimate["parts"].items())
        raise UserError(
            f"--minutes {recipe.total_minutes:g} allows too few steps on this machine ({steps}), "
            f"and is likely to make the base model worse; use --minutes {minutes} or more."
        )
    log_info(f"The test passed; the full run should take about {estimate['minutes']:g} minutes")
