"""The baseline samplers, and the search for the cheapest stock solver that keeps quality."""

from collections.abc import Callable, Iterator
from statistics import fmean
from typing import TypedDict

from ...config.recipe import Recipe
from ...runtime.logging import log_info
from .quality import QualityMetrics, keeps_quality

# The minimum that has kept a cpu model's KID, so an untuned baseline errs on the fast side.
DEFAULT_STOCK_STEPS = 6
_SEED_COUNT = 3
_SOLVERS = ("unipc", "dpm++")
_STEP_COUNTS = (3, 4, 5, 6, 7, 8, 10, 12, 16, 20, 25, 32, 50)
# A sampler whose first seed misses by this many tolerances is not run with the other seeds.
_EARLY_STOP_TOLERANCE_SCALE = 2.5

# Scores a recipe's sampler with one seed.
ScoreFunction = Callable[[Recipe, int], QualityMetrics]


class SamplerQuality(TypedDict):
    """A sampler's `metrics`, averaged over `seeds`, and whether they match the slow sampler's."""

    name: str
    seeds: int
    metrics: QualityMetrics
    keeps_quality: bool


class QualityComparison(TypedDict):
    """The model's `slow` and default (`ours`) samplers, and each `stock` solver that was tried."""

    slow: SamplerQuality
    ours: SamplerQuality
    stock: list[SamplerQuality]


def describe_sampler(recipe: Recipe) -> str:
    """Return a short label for the sampler of `recipe`."""
    sampling = recipe.sampling
    return (
        "the student" if recipe.student_step_count else f"{sampling.solver}, {sampling.steps} steps"
    )


def build_paper_recipe(recipe: Recipe) -> Recipe:
    """Use 100 guided steps. Flow matching has no DDIM, but the solver's own cost is negligible."""
    solver = "dpm++" if recipe.denoiser.objective == "flow" else "ddim"
    return _override_teacher_sampling(recipe, solver=solver, steps=100, guidance_interval=(0, 1))


def build_stock_recipe(recipe: Recipe, steps: int, solver: str = _SOLVERS[0]) -> Recipe:
    """Use a diffusers solver, with the model's tuned time shift and guidance interval."""
    return _override_teacher_sampling(recipe, solver=solver, steps=steps)


def compare_quality(
    recipe: Recipe, score: ScoreFunction, stock_steps: int | None
) -> tuple[Recipe, QualityComparison]:
    """Return the stock sampler to time, and the quality of every sampler that was scored.

    That sampler takes `stock_steps`, or with None the fewest steps that keep quality.
    """
    slow = recipe.with_sampling(slow=True)

    def average_metrics(sampler: Recipe, seed_count: int) -> QualityMetrics:
        runs = [score(sampler, seed) for seed in range(seed_count)]
        return {name: round(fmean(run[name] for run in runs), 4) for name in runs[0]}

    def evaluate_sampler(sampler: Recipe, seed_count: int = _SEED_COUNT) -> SamplerQuality:
        metrics = average_metrics(sampler, seed_count)
        return {
            "name": describe_sampler(sampler),
            "seeds": seed_count,
            "metrics": metrics,
            "keeps_quality": keeps_quality(metrics, average_metrics(slow, seed_count)),
        }

    rows, selected = [], slow
    for stock in [build_stock_recipe(recipe, stock_steps)] if stock_steps else _iter_stock(recipe):
        is_close = keeps_quality(score(stock, 0), score(slow, 0), _EARLY_STOP_TOLERANCE_SCALE)
        rows.append(evaluate_sampler(stock, _SEED_COUNT if is_close else 1))
        if stock_steps or rows[-1]["keeps_quality"]:
            selected = stock
            break
    ours = evaluate_sampler(recipe)
    if not ours["keeps_quality"]:
        log_info("The student is worse than its teacher; distill longer, or generate with --slow.")
    return selected, {"slow": evaluate_sampler(slow), "ours": ours, "stock": rows}


def _iter_stock(recipe: Recipe) -> Iterator[Recipe]:
    for steps in (steps for steps in _STEP_COUNTS if steps < recipe.sampling.steps):
        yield from (build_stock_recipe(recipe, steps, solver) for solver in _SOLVERS)


def _override_teacher_sampling(recipe: Recipe, **sampling: object) -> Recipe:
    return recipe.with_sampling(slow=True).with_overrides({"sampling": sampling})
