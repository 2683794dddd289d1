"""What a module in `tasks.components` declares about the network that it trains."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from ..config.recipe import Recipe
from ..networks.backbones import BackboneConfig
from ..runtime.seeding import fork_seeded_rng
from ..training.task import Task
from .context import SamplingRounds, TrainingContext


class TrainingSetup(NamedTuple):
    """A network and the task that trains it.

    Attributes:
        network: The module to optimize.
        task: The data and the loss.
        epoch_size: The examples per epoch, if not the number of training photographs.
        saved_network: The submodule that the model stores, if not all of `network`.
    """

    network: nn.Module
    task: Task
    epoch_size: int | None = None
    saved_network: nn.Module | None = None


class FineTuningSchedule(NamedTuple):
    """How `train --from` derives a component's schedule from that of the base model.

    Attributes:
        share: The component's relative share of the time budget.
        lr_scale: The learning rate as a multiple of the base model's.
        max_batch_size: Caps the batch size, so that a small dataset still gives many steps.
        max_epochs: Caps the epochs, so that a small dataset is not memorized.
        min_steps: A time budget that allows fewer steps is refused.
    """

    share: int
    lr_scale: float
    max_batch_size: int
    max_epochs: int | None
    min_steps: int = 0


@dataclass(frozen=True)
class ComponentSpec:
    """Everything that the trainer needs to know about one component.

    Attributes:
        name: The component's recipe section, and the stem of its weight file.
        builder: Builds the network and its task from (context, name, monotonic deadline).
        dependencies: The components that must be trained first, where the recipe has them.
        uses_mask_labels: Whether it reads the vessel and lesion masks of all photographs.
        retrain_on_fine_tuning: Whether `train --from` trains it, rather than copying the weights.
        fine_tuning_schedule: Its schedule under `train --from`; None keeps the base model's.
        architecture_keys: The section's keys that `train --from` cannot change.
        list_backbones: Returns the timm backbones that a recipe makes it build.
        rounds: The time-budgeted data generation that precedes its optimizer steps.
        dry_run_overrides: Section keys that shorten a dry run's other data generation.
    """

    name: str
    builder: Callable[[TrainingContext, str, float], TrainingSetup]
    dependencies: tuple[str, ...] = ()
    uses_mask_labels: bool = True
    retrain_on_fine_tuning: bool = False
    fine_tuning_schedule: FineTuningSchedule | None = None
    architecture_keys: tuple[str, ...] = ("shape",)
    list_backbones: Callable[[Recipe], list[BackboneConfig]] = lambda _: []
    rounds: SamplingRounds | None = None
    dry_run_overrides: Mapping[str, int] = field(default_factory=dict)

    def build_setup(self, context: TrainingContext, deadline: float) -> TrainingSetup:
        """Call `builder` with this component's own random seed."""
        with fork_seeded_rng(context.run.seed, self.name, "start"):
            return self.builder(context, self.name, deadline)
