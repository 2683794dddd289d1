"""Only a command's own output becomes the workspace's latest."""

from pathlib import Path

import pytest
from procedural_fundus import write_graded_directory

import synthfundus
from synthfundus.storage.atomic_io import read_json
from synthfundus.tasks.request import run_training

STORED_MODEL = Path(__file__).parents[1] / "stored/2/model"
COMPONENT_NAMES = "autoencoder", "grader", "denoiser", "student", "discriminator"
SMOKE = {"recipe": "smoke", "settings": {f"{name}.schedule.steps": 1 for name in COMPONENT_NAMES}}


@pytest.fixture(scope="module")
def raw_directory(tmp_path_factory):
    return write_graded_directory(tmp_path_factory.mktemp("raw"), [9, 8, 8, 8, 8])


def test_a_dry_run_changes_nothing(raw_directory, workspace):
    synthfundus.train(raw_directory, dry_run=True, **SMOKE)
    assert not (workspace / "latest.json").exists()


def test_top_up_changes_only_the_latest_set(raw_directory, workspace):
    synthfundus.generate(model=STORED_MODEL, top_up=raw_directory, no_filter=True)
    assert read_json(workspace / "latest.json").keys() == {"set"}


def test_only_the_train_command_changes_the_latest_data_and_model(raw_directory, workspace):
    run_training(raw_directory, **SMOKE)  # As the benchmarks train.
    assert not (workspace / "latest.json").exists()
    synthfundus.train(raw_directory, **SMOKE)
    assert read_json(workspace / "latest.json").keys() == {"data", "model"}
