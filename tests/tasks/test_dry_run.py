from collections import defaultdict
from pathlib import Path

import pytest

from synthfundus import generate, train
from synthfundus.storage.recipe_files import load_recipe
from synthfundus.tasks.context import DATASET_PASS_SECTION
from synthfundus.tasks.dry_run import SplitSizes, plan_run
from synthfundus.tasks.short_run import TOTAL_SECTION


def measure_disk_bytes(directory):
    return sum(path.stat().st_blocks * 512 for path in directory.rglob("*") if path.is_file())


@pytest.mark.slow
def test_train_dry_run_writes_nothing_and_predicts_disk_use(pair_data, workspace, monkeypatch):
    settings = {
        f"{name}.schedule.steps": 3
        for name in load_recipe("smoke").without_lesions().component_names
    }
    estimate = train(pair_data, recipe="smoke", settings=settings, dry_run=True)
    assert {component["steps"] for component in estimate["parts"].values()} == {3}
    assert measure_disk_bytes(workspace) == 0
    monkeypatch.setattr("synthfundus.training.loop.CHECKPOINT_INTERVAL_SECONDS", -1)
    monkeypatch.setattr("synthfundus.tasks.trainer._delete_caches", lambda _: None)
    directory = Path(train(pair_data, recipe="smoke", settings=settings)["path"])
    assert estimate["disk_bytes"] == pytest.approx(measure_disk_bytes(directory), rel=0.25)


@pytest.mark.parametrize("minutes", [None, 100])
def test_timings_are_extrapolated_to_the_full_run(minutes):
    recipe = load_recipe("smoke").without_masks()
    timings = defaultdict(list, {key: [5, 1] for key in recipe.budgeted_keys})
    timings["discriminator.schedule.steps"] = [5, 1]
    timings |= {DATASET_PASS_SECTION: [2], TOTAL_SECTION: [50]}
    recipe = recipe.with_time_budget(minutes) if minutes else recipe
    seconds, counts, _ = plan_run(
        recipe, recipe.component_names, timings, SplitSizes(800, 200), SplitSizes(80, 20)
    )
    if minutes:
        assert seconds == pytest.approx(60 * minutes, rel=0.03)
        assert counts["denoiser.schedule.steps"] > 4 * counts["autoencoder.schedule.steps"]
    else:
        # Steps; views of ten times the photographs; other rounds; loading; fixed overhead.
        assert seconds == (3 * 60 + 20 + 40) + 3 * 10 + (4 + 3) + 20 + (50 - 2 - 8 * 2)


def test_generate_dry_run_writes_nothing_and_predicts_disk_use(model, workspace):
    estimate = generate(model=model, n=400, no_filter=True, dry_run=True)
    assert not workspace.exists()
    directory = Path(generate(model=model, n=400, no_filter=True)["path"], "data")
    assert estimate["disk_bytes"] == pytest.approx(measure_disk_bytes(directory), rel=0.15)
