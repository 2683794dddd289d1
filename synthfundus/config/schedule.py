"""The optimization settings of one network."""

import math
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from ..runtime.base_config import BaseConfig


class ScheduleConfig(BaseConfig):
    """Training length, batch size, optimizer and learning rate schedule."""

    steps: PositiveInt | None = None
    """Optimizer steps. Without `steps` or `epochs`, the time budget determines them."""
    epochs: PositiveFloat | None = None
    """Passes over the training data, used if `steps` is not set."""
    fewest_steps: PositiveInt = 1
    """Minimum number of steps when `epochs` determines them, for small data sets."""
    most_epochs: PositiveFloat | None = None
    """Maximum number of epochs when the time budget determines the steps, against memorization."""
    repeats: int = Field(default=1, ge=1, le=100)
    """Maximum optimizer steps on one batch (repetitive training). Each counts as a step."""
    share: PositiveFloat
    """This network's weight in the division of the time budget."""
    batch_size: int = Field(ge=2)
    """Global batch size, summed over all ranks."""
    accumulation_steps: PositiveInt = 1
    """Gradient accumulation steps. Increased automatically if a GPU runs out of memory."""
    compile: bool = False
    """Whether to use `torch.compile` on a GPU, which takes about a minute to start."""
    optimizer: Literal["muon", "adamw"]
    """With `muon`, wide weight matrices use Muon and all other parameters use AdamW."""
    learning_rate: PositiveFloat
    """Peak learning rate."""
    learning_rate_overrides: dict[str, PositiveFloat] = Field(default={})
    """Peak learning rates by parameter name prefix. These parameters have no weight decay."""
    learning_rate_decay: bool = True
    """Whether the learning rate decays linearly to zero over the second half of training."""
    adam_beta2: float = Field(default=0.99, gt=0, lt=1)
    """AdamW's second-moment decay rate."""
    weight_decay: float = Field(ge=0)
    """Decoupled weight decay of the weight matrices."""
    warmup_steps: PositiveInt
    """Steps of linear learning rate warmup."""
    ema_span: float = Field(ge=0, le=1)
    """Approximate EMA window, as a fraction of the steps so far. 0 disables the EMA."""

    def get_fixed_step_count(self, example_count: int) -> int | None:
        """Return the steps for a data set of `example_count`, or None if the budget sets them."""
        if self.steps or not self.epochs:
            return self.steps
        return max(math.ceil(self.epochs * example_count / self.batch_size), self.fewest_steps)
