import re
from collections import defaultdict

import pytest

from synthfundus import UserError, train
from synthfundus.storage.recipe_files import load_recipe
from synthfundus.tasks.components.student import StudentTask
from synthfundus.tasks.dry_run import SplitSizes, find_required_minutes, plan_run
from synthfundus.tasks.fine_tuning import BaseCheckpoint, list_trained_specs
from synthfundus.tasks.preflight import needs_preflight
from synthfundus.tasks.short_run import TOTAL_SECTION
from synthfundus.training.state import TrainingState


@pytest.mark.parametrize("name", ["cpu", "gpu", "gpu-512", "paper-ordinal", "paper-retree"])
def test_full_recipes_need_a_preflight_and_shrunk_ones_do_not(name):
    assert needs_preflight(load_recipe(name), 300, None)
    assert not needs_preflight(load_recipe(name, shrink=True), 300, None)


def test_late_component_fails_before_a_long_run_starts(data, workspace, monkeypatch):
    def fail(*_):
        raise RuntimeError("the student is broken")

    monkeypatch.setattr(StudentTask, "compute_loss", fail)
    with pytest.raises(RuntimeError, match="the student is broken"):
        train(data, recipe="smoke", minutes=11, out=workspace / "model")
    assert not (workspace / "model").exists()
    assert not any(workspace.rglob("*.cache.*"))


def test_execution_settings_can_change_on_a_resume(data, monkeypatch, capsys):
    def save_and_interrupt(state, path, save=TrainingState.save):
        save(state, path)
        raise KeyboardInterrupt

    options, schedule = {"recipe": "smoke", "only": "grader"}, {"steps": 3}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("synthfundus.training.loop.CHECKPOINT_INTERVAL_SECONDS", -1)
        patch.setattr(TrainingState, "save", save_and_interrupt)
        train(data, **options, settings={"grader.schedule": schedule | {"compile": True}})
    train(data, **options, settings={"grader.schedule": schedule | {"accumulation_steps": 2}})
    assert "Resuming the grader at step 1" in capsys.readouterr().err


def test_fine_tuning_refuses_a_budget_that_is_too_short(model, data, workspace):
    with pytest.raises(UserError, match=r"--minutes 0.01 allows too few steps") as failure:
        train(data, from_=model, minutes=0.01, out=workspace / "model")
    assert re.search(r"use --minutes \d+ or more", str(failure.value))
    assert not (workspace / "model").exists()


def test_fine_tuning_dry_run_plans_only_the_retrained_components(model, data):
    estimate = train(data, from_=model, minutes=600, dry_run=True)
    assert [*estimate["parts"]] == ["grader", "denoiser", "student", "discriminator"]
    assert estimate["required_minutes"] is None
    assert estimate["parts"]["grader"]["steps"] <= 20 * 280 / 16  # Its epoch limit.


def test_fine_tuning_a_pair_model_plans_on_data_without_masks(pair_model, data):
    assert "denoiser" in train(data, from_=pair_model, minutes=600, dry_run=True)["parts"]


def test_a_dry_run_covers_the_lesion_components(lesion_data):
    parts = train(lesion_data, recipe="smoke", dry_run=True)["parts"]
    assert {"lesion_segmenter", "lesion_autoencoder"} < parts.keys()


def test_suggested_budget_is_accepted_even_if_steps_become_slower(model):
    base, sizes = BaseCheckpoint.open(model), SplitSizes(300, 50)

    def find_minutes(minutes, seconds_per_step):
        recipe = base.build_fine_tuning_recipe().with_time_budget(minutes)
        specs = list_trained_specs(recipe, base)
        timings = defaultdict(lambda: [0, 0], {TOTAL_SECTION: [120]})
        timings |= {key: [0, seconds_per_step] for key in recipe.budgeted_keys}
        timings["discriminator.schedule.steps"] = [0, 0.01]

        def plan_budget(budget):
            names = [spec.name for spec in specs]
            return plan_run(recipe.with_time_budget(budget), names, timings, sizes, sizes)

        return find_required_minutes(recipe, specs, sizes.train, plan_budget)

    suggested = find_minutes(3, 3.0)
    assert 3 < suggested < 30
    assert find_minutes(suggested, 4.5) is None
