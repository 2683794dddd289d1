"""The number of training seeds that a benchmark's confidence intervals need."""

from ..runtime.errors import UserError

MIN_SEED_COUNT = 3


def validate_seed_count(seed_count: int) -> None:
    """Raise `UserError` if `seed_count` runs are too few to estimate the variance between runs."""
    if seed_count < MIN_SEED_COUNT:
        raise UserError(f"--seeds must be at least {MIN_SEED_COUNT}, got {seed_count}.")
