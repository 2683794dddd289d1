"""Distributed training and generation with two CPU ranks on loopback."""

import itertools
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file

from synthfundus import generate, train
from synthfundus.generation import writer
from synthfundus.storage.atomic_io import read_json
from synthfundus.storage.manifests import SetManifest
from synthfundus.storage.outputs import read_manifest
from synthfundus.storage.recipe_files import load_recipe
from synthfundus.storage.shards import get_shard_paths, read_column
from synthfundus.training.state import TrainingState

PAIR_RUN, IMAGE_RUN = (
    {f"{name}.schedule.steps": 6 for name in recipe.component_names}
    for recipe in (load_recipe("smoke").without_lesions(), load_recipe("smoke").without_masks())
)
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture(scope="module", autouse=True)
def single_threaded_cpu():
    """Match the ranks' device and thread count, on which bitwise results depend."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        yield
    torch.set_num_threads(thread_count)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def interrupt_after_first_call(function):
    call_counter = itertools.count()

    def call_and_interrupt(*arguments):
        function(*arguments)
        if next(call_counter) == 0:
            raise KeyboardInterrupt

    return call_and_interrupt


@pytest.fixture(scope="module")
def job(data, pair_data, model, tmp_path_factory):
    """One rank starts a model and a set. Two ranks finish them and are killed in another model."""
    root = tmp_path_factory.mktemp("ranks")
    plan = {
        "directory": str(root),
        "data": str(data),
        "pair_data": str(pair_data),
        "resumed": {"recipe": "smoke", "settings": PAIR_RUN, "out": str(root / "resumed")},
        "killed": {"recipe": "smoke", "settings": IMAGE_RUN, "out": str(root / "killed")},
        "generate": {"model": str(model), "n": 43, "no_filter": True, "out": str(root / "two")},
        "sweep": {"model": str(model)},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("synthfundus.storage.shards.ROWS_PER_SHARD", 8)
        patch.setattr("synthfundus.training.loop.CHECKPOINT_INTERVAL_SECONDS", -1)
        generate(**plan["generate"] | {"out": root / "one"})
        patch.setattr(TrainingState, "save", interrupt_after_first_call(TrainingState.save))
        patch.setattr(writer, "write_json", interrupt_after_first_call(writer.write_json))
        with pytest.raises(KeyboardInterrupt):
            train(pair_data, **plan["resumed"])
        with pytest.raises(KeyboardInterrupt):
            generate(**plan["generate"])
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-port {find_free_port()}"
    command = [sys.executable, *launcher.split(), Path(__file__).with_name("rank_driver.py")]
    process = subprocess.run(
        [*command, json.dumps(plan)], env=os.environ | ENVIRONMENT, capture_output=True, text=True
    )
    assert "SIGKILL" in process.stderr, process.stderr[:8000]
    reports = [read_json(root / f"rank{rank}.json") for rank in range(2)]
    return SimpleNamespace(directory=root, plan=plan, reports=reports, stderr=process.stderr)


def test_weights_and_ema_change_at_every_step_and_agree_across_ranks(job):
    first, second = job.reports
    assert first["world_size"] == 2
    assert first["steps"] == second["steps"]
    steps, weights, ema_weights = zip(*first["steps"], strict=True)
    assert len(steps) == len(set(weights)) == len(set(ema_weights)) > 40
    assert weights != ema_weights


def test_two_ranks_resume_a_single_rank_run(job):
    assert job.stderr.count("Resuming the segmenter at step 1") == 1
    assert job.reports[0]["trained"] == job.reports[1]["trained"]
    assert generate(model=job.directory / "resumed", pairs=True, n=2, no_filter=True)["count"] == 2


def test_one_rank_resumes_a_killed_two_rank_run(job, data, capsys):
    assert train(data, **job.plan["killed"])["complete"]
    assert "Resuming the denoiser at step 1" in capsys.readouterr().err


def test_two_ranks_equal_two_accumulation_steps(job, data, tmp_path):
    def train_autoencoder(accumulation_steps):
        settings = IMAGE_RUN | {"autoencoder.schedule.accumulation_steps": accumulation_steps}
        directory = tmp_path / str(accumulation_steps)
        train(data, recipe="smoke", settings=settings, only="autoencoder", out=directory)
        return load_file(directory / "autoencoder.safetensors")

    weights = load_file(job.directory / "killed/autoencoder.safetensors")
    torch.testing.assert_close(weights, train_autoencoder(2))
    with pytest.raises(AssertionError):
        torch.testing.assert_close(weights, train_autoencoder(1))


def test_one_and_two_ranks_generate_the_same_set(job):
    one, two = (read_manifest(job.directory / name, SetManifest) for name in ("one", "two"))
    assert "Resuming with 8 images" in job.stderr
    assert one == two
    assert len({*read_column(get_shard_paths(job.directory / "two", two), "seed")}) == 43


def test_errors_reach_every_rank_and_other_commands_reject_several_ranks(job):
    for report in job.reports:
        assert "absent" in report["missing_model_error"]
        assert "run this as one process" in report["unsupported_command_error"]
        assert report["estimate"]["ranks"] == 2


@pytest.mark.slow
def test_one_rank_finishes_a_set_killed_under_accelerate(model, tmp_path, capsys):
    launcher = f"--multi_gpu --num_processes 2 --main_process_port {find_free_port()}".split()
    options = ["--model", model, "--n", "1000", "--no-filter", "--out", tmp_path / "killed"]
    command = [sys.executable, "-m", "accelerate.commands.launch", *launcher, "-m", "synthfundus"]
    with subprocess.Popen([*command, "generate", *options], env=os.environ | ENVIRONMENT) as parent:
        # Only the second rank writes the second shard.
        while parent.poll() is None and not any(tmp_path.rglob("train-00001.json")):
            time.sleep(0.01)
        workers = psutil.Process(parent.pid).children(recursive=True)
        for process in (*workers, parent):
            process.kill()
    psutil.wait_procs(workers, 1)
    assert len(workers) >= 2
    directories = [tmp_path / "killed", tmp_path / "uninterrupted"]
    for directory in directories:
        generate(model=model, n=1000, no_filter=True, out=directory)
    assert "Resuming with" in capsys.readouterr().err
    resumed, expected = (read_manifest(directory, SetManifest) for directory in directories)
    assert resumed == expected
