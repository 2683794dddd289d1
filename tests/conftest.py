"""Every client is pointed at the stand-in Hub before it is imported, so no test leaves loopback."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings
from procedural_fundus import write_graded_directory, write_pair_directory
from procedural_lesions import write_lesion_directory
from stand_in_hub import TOKEN, StandInHub

import synthfundus

# The workers share the cores. Networks this small gain little from a second thread.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

_HUB, _HOME = StandInHub(), tempfile.mkdtemp()
atexit.register(shutil.rmtree, _HOME, ignore_errors=True)
for _name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
    del os.environ[_name]
os.environ.update(
    HF_ENDPOINT=_HUB.url,
    HF_HOME=_HOME,
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_XET="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    NO_PROXY="127.0.0.1",
    SYNTHFUNDUS_WORKSPACE=str(Path(_HOME, "workspace")),
)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("SYNTHFUNDUS_WORKSPACE", str(tmp_path / "workspace"))
    return tmp_path / "workspace"


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr("datasets.config.USE_PARQUET_EXPORT", False)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("synthfundus.publishing.hub_errors.RETRY_DELAYS", (0, 0))
    _HUB.reset()
    return _HUB


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """The directory of the session fixtures' outputs, which all workers share.

    If `SYNTHFUNDUS_TEST_CACHE` names one, its contents persist between runs. Delete it after
    a change to preparation, training or the fixtures below.
    """
    if cache_directory := os.environ.get("SYNTHFUNDUS_TEST_CACHE"):
        Path(cache_directory).mkdir(parents=True, exist_ok=True)
        return Path(cache_directory).resolve()
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


@pytest.fixture(scope="session")
def build_once(shared_directory, tmp_path_factory):
    """Return a function that runs `build(directory)` once, and gives each worker its own copy."""

    def copy_or_build(name, build):
        directory, done_marker = shared_directory / name, shared_directory / f"{name}.done"
        with FileLock(shared_directory / f"{name}.lock"):
            if not done_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                build(directory)
                done_marker.touch()
            return shutil.copytree(directory, tmp_path_factory.mktemp("fixture") / name)

    return copy_or_build


@pytest.fixture(scope="session")
def photos(build_once):
    counts = [80, 60, 60, 40, 40]
    return build_once("st-example-clinic", lambda out: write_graded_directory(out, counts))


@pytest.fixture(scope="session")
def data(photos, build_once):
    return build_once("data", lambda out: synthfundus.prepare(photos, size=64, out=out))


@pytest.fixture(scope="session")
def model(data, build_once, shared_directory, request):
    """A smoke model, trained long enough for each network to learn something."""
    names = "autoencoder", "grader", "denoiser", "discriminator"
    settings = {f"{name}.schedule.steps": 300 for name in names}
    settings |= {"student.sampling_rounds": 12, "student.schedule.steps": 80}
    # Train the pair model instead of waiting for the worker that trains this one.
    needs_pair_model = any("pair_model" in test.fixturenames for test in request.session.items)
    if needs_pair_model and (shared_directory / "model.lock").exists():
        request.getfixturevalue("pair_model")
    return build_once(
        "model", lambda out: synthfundus.train(data, recipe="smoke", settings=settings, out=out)
    )


@pytest.fixture(scope="session")
def pair_sources(build_once):
    def write_sources(out):
        write_pair_directory(out / "a", 10, 4, 7000)
        write_pair_directory(out / "b", 10, 4, 8000)

    root = build_once("pair-sources", write_sources)
    return [root / "a", root / "b"]


@pytest.fixture(scope="session")
def pair_data(pair_sources, build_once):
    """Pairs without grades, and graded photographs without masks."""

    def prepare(out):
        # A sibling of the pair sources, because sources are numbered in path order.
        graded_directory = write_graded_directory(pair_sources[0].with_name("c"), [24] * 5)
        synthfundus.prepare(*pair_sources, graded_directory, size=128, out=out)

    return build_once("pair-data", prepare)


@pytest.fixture(scope="session")
def pair_model(pair_data, build_once):
    steps = {"segmenter": 120, "disc_finder": 250, "upscaler": 150, "autoencoder": 150}
    settings = {f"{name}.schedule.steps": count for name, count in steps.items()}
    return build_once(
        "pairs-model",
        lambda out: synthfundus.train(pair_data, recipe="smoke", settings=settings, out=out),
    )


@pytest.fixture(scope="session")
def lesion_data(build_once):
    """Photographs with lesion masks and no grades, and graded ones without masks."""

    def write_sources(out):
        write_lesion_directory(out / "annotated", 10, 4, 9000)
        write_graded_directory(out / "graded", [12] * 5)

    sources = sorted(build_once("lesion-sources", write_sources).iterdir())
    return build_once("lesion-data", lambda out: synthfundus.prepare(*sources, size=128, out=out))


@pytest.fixture(scope="session")
def lesion_model(lesion_data, build_once):
    """A smoke model with a working lesion segmenter. Its other networks are barely trained."""
    names = "autoencoder", "grader", "denoiser", "student", "discriminator"
    settings = {f"{name}.schedule.steps": 5 for name in names}
    settings |= {"lesion_segmenter.schedule.steps": 150}
    return build_once(
        "lesion-model",
        lambda out: synthfundus.train(lesion_data, recipe="smoke", settings=settings, out=out),
    )


@pytest.fixture
def weight_updates(monkeypatch):
    """For each optimizer step, which parameters changed. Disables downloads and validation."""
    import timm
    import torch

    from synthfundus.training.state import TrainingState

    updates, advance, create_model = [], TrainingState.advance, timm.create_model

    def record_and_advance(state):
        pairs = zip(state.network.parameters(), state.ema_network.parameters(), strict=True)
        updates.append([not torch.equal(*pair) for pair in pairs])
        parameter_count = sum(weight.numel() for weight in state.network.parameters())
        name = type(state.network).__name__
        print(f"{name}: {parameter_count:,} parameters, {sum(updates[-1])} tensors updated")
        advance(state)

    monkeypatch.setattr(TrainingState, "advance", record_and_advance)
    monkeypatch.setattr(
        timm, "create_model", lambda name, _, **options: create_model(name, **options)
    )
    monkeypatch.setattr("synthfundus.training.loop._validate_network", lambda *_: {})
    monkeypatch.setattr("synthfundus.training.loop.CHECKPOINT_INTERVAL_SECONDS", 1e9)
    return updates


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr("synthfundus.storage.shards.ROWS_PER_SHARD", 8)
