import itertools
import shutil
from pathlib import Path

import pytest
from procedural_fundus import write_graded_directory
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from synthfundus import UserError, generate, prepare, train
from synthfundus.config.recipe import COMPONENT_NAMES
from synthfundus.datasets.synthetic import write_synthetic_dataset
from synthfundus.storage import shards
from synthfundus.storage.atomic_io import read_json
from synthfundus.storage.manifests import ModelManifest
from synthfundus.storage.outputs import read_manifest
from synthfundus.storage.recipe_files import load_recipe
from synthfundus.tasks.recipe_selection import resolve_recipe
from synthfundus.tasks.registry import list_specs, load_specs
from synthfundus.tasks.short_run import run_on_sample
from synthfundus.tasks.trainer import train_component
from synthfundus.training.state import TrainingState

IMAGE_COMPONENTS = load_recipe("smoke").without_masks().component_names
SHORT_RUN = {f"{name}.schedule.steps": 4 for name in IMAGE_COMPONENTS}


def read_outputs(result):
    manifest = read_manifest(Path(result["path"]), ModelManifest)
    return manifest.files, manifest.thresholds, manifest.audit


def test_every_recipe_component_has_a_spec_and_follows_its_dependencies():
    specs = load_specs()
    assert specs.keys() == {*COMPONENT_NAMES}
    for index, name in enumerate(COMPONENT_NAMES):
        assert {*specs[name].dependencies} <= {*COMPONENT_NAMES[:index]}


@pytest.mark.cuda
def test_training_converges_and_logs(model):
    components = read_manifest(model, ModelManifest).components
    assert components["grader"].validation_metrics["qwk"] > 0.85
    events = EventAccumulator(str(model / "training/tensorboard/denoiser")).Reload()
    losses = [event.value for event in events.Scalars("denoiser/loss")]
    assert losses[-1] < 0.9 * losses[0]
    assert events.Tags()["images"] == ["denoiser/samples"]


def test_finished_model_keeps_no_cache(model):
    suffixes = {path.suffix for path in (model / "training").iterdir() if path.is_file()}
    assert suffixes == {".json"}


def test_model_is_relocatable_and_contains_no_source_path(model, tmp_path):
    ignore = shutil.ignore_patterns("training", ".*")
    moved = shutil.copytree(model, tmp_path / "moved", ignore=ignore)
    assert {path.suffix for path in moved.iterdir()} == {".safetensors", ".json", ".yaml", ".md"}
    assert not any(b"example-clinic" in path.read_bytes() for path in moved.iterdir())
    assert generate(model=moved, n=2, no_filter=True)["count"] == 2


@pytest.mark.parametrize("paired", [False, True], ids=["graded", "ungraded pairs"])
def test_run_interrupted_in_every_component_matches_an_uninterrupted_run(
    paired, data, pair_sources, tmp_path, monkeypatch
):
    data = prepare(*pair_sources, size=128)["path"] if paired else data
    names = ("segmenter", "disc_finder", "upscaler", "mask_autoencoder", "autoencoder")
    names = (*names, "denoiser", "student") if paired else IMAGE_COMPONENTS
    options = {"recipe": "smoke", "settings": {f"{name}.schedule.steps": 4 for name in names}}
    uninterrupted = train(data, **options, out=tmp_path / "uninterrupted")
    save_counter, save = itertools.count(1), TrainingState.save

    def save_and_interrupt(state, path):
        save(state, path)
        if next(save_counter) % 3 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr("synthfundus.training.loop.CHECKPOINT_INTERVAL_SECONDS", -1)
    monkeypatch.setattr("synthfundus.training.loop._MAX_OVERHEAD_FRACTION", 1e9)
    monkeypatch.setattr(TrainingState, "save", save_and_interrupt)
    for _ in range(4 * len(uninterrupted["parts"]) // 3):
        with pytest.raises(KeyboardInterrupt):
            train(data, **options)
    assert read_outputs(train(data, **options)) == read_outputs(uninterrupted)


def test_time_budget_resolves_to_counts_that_reproduce_the_model(data):
    timed = train(data, recipe="smoke", minutes=0.1)
    recipe_path = Path(timed["path"], "recipe.yaml")
    counts = read_json(Path(timed["path"], "training/budget.json"))["counts"]
    assert set(counts) == set(load_recipe("smoke").without_masks().budgeted_keys)
    assert load_recipe(recipe_path).denoiser.schedule.steps == counts["denoiser.schedule.steps"]
    repeated = train(data, recipe=recipe_path)
    assert repeated["path"] != timed["path"]
    assert read_outputs(repeated) == read_outputs(timed)


def test_components_train_separately_and_the_test_split_is_never_opened(data, monkeypatch):
    opened, parquet_file = [], shards.pq.ParquetFile
    monkeypatch.setattr(
        shards.pq, "ParquetFile", lambda path: opened.append(path.name) or parquet_file(path)
    )
    options = {"recipe": "smoke", "settings": SHORT_RUN}
    with pytest.raises(UserError, match="needs the autoencoder"):
        train(data, only=["denoiser"], **options)
    partial = train(data, only=["autoencoder", "denoiser"], **options)
    assert partial["waiting"] == ["grader", "student", "discriminator"]
    with pytest.raises(UserError, match=r"incomplete|unfinished"):
        generate(model=partial["path"])
    assert train(data, **options)["complete"]
    assert {name.split("-")[0] for name in opened} == {"train", "validation"}


@pytest.mark.slow
def test_full_cpu_networks_train_without_a_download(data):
    settings = {
        "size": 64,
        "pretrained": False,
        "precision": "fp32",
        "batch_size": 4,
        "sampling.steps": 1,
        "denoiser.cached_views": 1,
        "student.sampling_rounds": 2,
        "discriminator.sampling_rounds": 2,
        **{f"{name}.schedule": {"steps": 2, "batch_size": 2} for name in IMAGE_COMPONENTS},
    }
    result = train(data, recipe="cpu", settings=settings)
    assert result["parts"]["denoiser"]["parameter_count"] > 5e6


@pytest.mark.full_size
@pytest.mark.parametrize("recipe_name", ["gpu", "gpu-512"])
def test_each_full_size_gpu_network_takes_optimizer_steps(
    recipe_name, tmp_path, monkeypatch, weight_updates
):
    """Every component, at the recipe's resolution and widths, with the smallest batch."""
    recipe, step_count = load_recipe(recipe_name), 3
    dataset = write_synthetic_dataset(tmp_path / "data", recipe.get_pairs().size, 8, 5)
    recipe, settings = resolve_recipe(recipe, dataset), {"batch_size": 2, "sampling.steps": 3}
    for name in recipe.component_names:
        settings[f"{name}.schedule"] = {"steps": step_count, "batch_size": 2, "weight_decay": 0}
    recipe = recipe.with_overrides(settings)
    monkeypatch.setattr("synthfundus.tasks.short_run.STEP_COUNT", step_count)

    def train_components(context):
        for spec in list_specs(recipe):
            train_component(context, spec, deadline=0)

    run_on_sample(recipe, dataset, None, tmp_path, train_components)
    assert len(weight_updates) == step_count * len(recipe.component_names)
    # Zero-initialized layers block the gradient for up to two steps.
    assert all(sum(updated) > 0.8 * len(updated) for updated in weight_updates[2::step_count])


def test_gpu_recipes_have_the_same_latent_resolution():
    small, large = load_recipe("gpu"), load_recipe("gpu-512")
    assert large.size // large.latent_factor == small.size // small.latent_factor
    assert large.mask_autoencoder.shape.downsampling_factor == large.latent_factor


@pytest.mark.slow
def test_structure_encoder_learns_to_match_views(data):
    settings = {"denoiser.structure": True, "structure.schedule.steps": 150}
    directory = Path(train(data, recipe="smoke", settings=settings, only="structure")["path"])
    metrics = read_json(directory / "training/structure.json")["validation_metrics"]
    assert metrics["pairing_accuracy"] > 0.4  # Chance accuracy is 1 in 55.


def test_corrected_terms_reach_the_cards_without_retraining(photos):
    first = train(photos, recipe="smoke", settings=SHORT_RUN)
    prepare(photos, size=64, terms="CC BY-NC 4.0")
    assert train(recipe="smoke", settings=SHORT_RUN) == first
    assert "CC BY-NC 4.0" in Path(generate(n=1, no_filter=True)["path"], "README.md").read_text()


def test_failed_download_is_reported_before_any_output_exists(data, hub, tmp_path):
    with pytest.raises(UserError, match="--set pretrained=false"):
        train(data, recipe="smoke", settings={"pretrained": True}, out=tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("counts", "message"), [([4, 4, 4, 0, 4], r"grade 3 \(severe\)"), ([2] * 5, "too few")]
)
def test_insufficient_data_is_rejected(tmp_path, counts, message):
    with pytest.raises(UserError, match=message):
        train(write_graded_directory(tmp_path / "photos", counts), recipe="smoke")
