"""Kills, full disks and corrupt files. Set `KILLS=20` to kill each command more often."""

import itertools
import math
import os
import random
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from killable_process import run_in_subprocess
from procedural_fundus import write_graded_directory
from synthfundus_cli.app import app
from typer.testing import CliRunner

import synthfundus
from synthfundus.storage.atomic_io import read_json
from synthfundus.storage.checksums import compute_checksum
from synthfundus.tasks.components.grader import GraderTask
from synthfundus.training.state import TrainingState

KILLS = int(os.environ.get("KILLS", "1"))
COMPONENTS = ("autoencoder", "grader", "denoiser", "student", "discriminator")
SHORT_SCHEDULES = {f"{name}.schedule.steps": 8 for name in COMPONENTS}
REPO = "researcher/eyes"


@pytest.fixture(scope="module")
def reference_runs(tmp_path_factory):
    """Each command's arguments, and the directory and time of its uninterrupted run."""
    root = tmp_path_factory.mktemp("unbroken")
    jobs = {
        "prepare": ([write_graded_directory(root / "eyes", [16] * 5)], {"size": 64}),
        "train": ([root / "prepare"], {"recipe": "smoke", "settings": SHORT_SCHEDULES}),
        "generate": ([], {"model": root / "train", "n": 40, "no_filter": True}),
    }
    return {
        command: (
            arguments,
            options,
            root / command,
            run_in_subprocess(command, *arguments, **options, out=root / command),
        )
        for command, (arguments, options) in jobs.items()
    }


def get_verified_checksums(directory):
    checksums = read_json(directory / "manifest.json")["files"]
    assert checksums == {name: compute_checksum(directory / name) for name in checksums}
    return checksums


def sample_kill_times(command, seconds):
    """Return one random time in each of `KILLS` equal intervals of the run."""
    rng = random.Random(command)
    return [seconds * (n + rng.uniform(0.05, 0.95)) / KILLS for n in range(KILLS)]


@pytest.mark.parametrize("command", ["prepare", "train", "generate"])
def test_a_killed_run_ends_as_an_uninterrupted_one(reference_runs, command, tmp_path):
    arguments, options, expected, seconds = reference_runs[command]
    for number, kill_time in enumerate(sample_kill_times(command, seconds)):
        out = tmp_path / str(number)
        run_in_subprocess(command, *arguments, **options, out=out, kill_after=kill_time)
        run_in_subprocess(command, *arguments, **options, out=out)
        assert get_verified_checksums(out) == get_verified_checksums(expected)


def test_a_killed_upload_ends_as_an_uninterrupted_one(reference_runs, hub):
    source = reference_runs["generate"][2]
    seconds = run_in_subprocess("publish", source, repo=REPO)
    expected = hub.repos[REPO].get_files()
    for kill_time in sample_kill_times("publish", seconds):
        hub.reset()
        run_in_subprocess("publish", source, repo=REPO, kill_after=kill_time)
        run_in_subprocess("publish", source, repo=REPO)
        assert hub.repos[REPO].get_files() == expected


@contextmanager
def limit_file_size(max_bytes):
    """Writes fail as on a full disk, once a file has `max_bytes`."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def invoke_cli(reference_runs, command, out):
    arguments, options, *_ = reference_runs[command]
    flags = {
        "prepare": ["--size=64"],
        "train": ["--recipe=smoke", *(f"--set={key}={n}" for key, n in SHORT_SCHEDULES.items())],
        "generate": [f"--model={options.get('model')}", "--n=40", "--no-filter"],
    }
    return CliRunner().invoke(app, [command, *map(str, arguments), *flags[command], f"--out={out}"])


@pytest.mark.parametrize(
    ("command", "max_bytes"),
    [("prepare", 9_000), ("train", 9_000), ("train", 10**6), ("generate", 9_000)],
)
def test_a_full_disk_gets_a_clear_error_and_the_rerun_finishes(
    reference_runs, command, max_bytes, tmp_path, small_shards, monkeypatch, capfd
):
    monkeypatch.setattr("synthfundus.training.loop.CHECKPOINT_INTERVAL_SECONDS", 0)
    with limit_file_size(max_bytes):
        result = invoke_cli(reference_runs, command, tmp_path / "out")
    assert result.exit_code == 1 and "fix that" in result.stderr.splitlines()[-1]
    assert invoke_cli(reference_runs, command, tmp_path / "out").exit_code == 0
    assert get_verified_checksums(tmp_path / "out") == get_verified_checksums(
        reference_runs[command][2]
    )


def test_a_full_disk_leaves_the_published_set_as_it_was(reference_runs, hub):
    arguments = ["publish", str(reference_runs["generate"][2]), f"--repo={REPO}"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    before = hub.repos[REPO].get_files()
    with limit_file_size(9_000):
        result = CliRunner().invoke(app, [*arguments, "--format=webdataset"])
    assert result.exit_code == 1 and "File too large" in result.stderr.splitlines()[-1]
    assert hub.repos[REPO].get_files() == before


@pytest.mark.parametrize("command", ["train", "train --dry-run", "benchmark grading"])
def test_a_truncated_shard_is_named(reference_runs, command, tmp_path):
    data = shutil.copytree(reference_runs["prepare"][2], tmp_path / "data")
    shard = data / "data/train-00000.parquet"
    shard.write_bytes(shard.read_bytes()[:500])
    result = CliRunner().invoke(app, [*command.split(), str(data), "--recipe=smoke"])
    assert result.exit_code == 1 and shard.name in result.stderr.splitlines()[-1]


def test_ctrl_c_and_then_a_corrupt_checkpoint_lose_only_that_component(
    reference_runs, tmp_path, monkeypatch
):
    save, out = TrainingState.save, tmp_path / "out"

    def interrupted(state, path):
        save(state, path)
        if path.name.startswith("grader"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("synthfundus.training.loop.CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(TrainingState, "save", interrupted)
        stopped = invoke_cli(reference_runs, "train", out)
    assert stopped.exit_code == 130 and "run the same command again" in stopped.stderr
    checkpoint = Path(out, "training/grader.checkpoint.safetensors")
    content = checkpoint.read_bytes()
    for corrupted in (content[:500], content[:-500] + b"x" * 500):
        checkpoint.write_bytes(corrupted)
        with pytest.raises(synthfundus.UserError, match=r"grader\.checkpoint.* is corrupt; delete"):
            synthfundus.train(*reference_runs["train"][0], **reference_runs["train"][1], out=out)
    checkpoint.unlink()
    resumed = invoke_cli(reference_runs, "train", out)
    assert "autoencoder" not in resumed.stderr
    assert get_verified_checksums(out) == get_verified_checksums(reference_runs["train"][2])


def test_a_nan_loss_keeps_the_last_checkpoint(reference_runs, tmp_path, monkeypatch):
    loss, steps, out = GraderTask.compute_loss, itertools.count(), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr("synthfundus.training.loop.CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(
            GraderTask, "compute_loss", lambda *a: loss(*a) * (1 if next(steps) < 4 else math.nan)
        )
        stopped = invoke_cli(reference_runs, "train", out)
    assert stopped.exit_code == 1 and "grader diverged at step 4" in stopped.stderr
    assert "Resuming the grader" in invoke_cli(reference_runs, "train", out).stderr
    assert get_verified_checksums(out) == get_verified_checksums(reference_runs["train"][2])
