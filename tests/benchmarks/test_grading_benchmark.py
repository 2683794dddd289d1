import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from procedural_fundus import save_photograph, write_graded_directory

from synthfundus import UserError, benchmark, create_mixed_sampler, generate, prepare, publish
from synthfundus.benchmarks.grading import classifier
from synthfundus.benchmarks.grading.arms import plan_arms
from synthfundus.benchmarks.grading.pools import ImagePool
from synthfundus.benchmarks.grading.table import compare_arms
from synthfundus.datasets.fundus_dataset import FundusDataset
from synthfundus.networks.classifier import PooledBackbone
from synthfundus.runtime.grades import ICDR
from synthfundus.storage.manifests import DataManifest
from synthfundus.storage.outputs import read_manifest
from synthfundus.storage.shards import get_shard_paths, read_column

FAST_OPTIONS = {"ratios": [1], "steps": 4}
STARTER_OPTIONS = {"model": "starter", "recipe": "smoke", "n": 1, "no_filter": True}


def write_labelled_images(directory, labels):
    """Image i shows grade i % 5, whatever its label."""
    for index, label in enumerate(labels):
        save_photograph(directory / str(label) / f"{index}.jpg", 60_000 + index, index % 5)
    return directory


def prepare_small_data(root, train_counts):
    """`train_counts` images by grade, and enough held-out images for narrow intervals."""
    splits = {"train": train_counts, "val": [10] * 5, "test": [30] * 5}
    for index, (split, counts) in enumerate(splits.items()):
        write_graded_directory(root / split, counts, 100_000 + 10_000 * index)
    return prepare(root, size=64)["path"]


@pytest.fixture(scope="module")
def small_data(tmp_path_factory):
    return prepare_small_data(tmp_path_factory.mktemp("small"), [2] * 5)


@pytest.fixture(scope="module")
def generated_set(model):
    return Path(generate(model=model, n=20, no_filter=True, seed=7)["path"])


@pytest.fixture(scope="module")
def training_photos(photos, data, tmp_path_factory):
    """A directory of twelve photographs that `model` was trained on."""
    directory = tmp_path_factory.mktemp("training-photos")
    shards = get_shard_paths(data, read_manifest(data, DataManifest), "train")
    for filename in read_column(shards, "file")[:12]:
        (directory / filename).parent.mkdir(exist_ok=True)
        shutil.copy(photos / filename, directory / filename)
    return directory


def test_correct_labels_help_small_training_set(tmp_path):
    # With every grade present, the real arm is already too near the ceiling for a clear gain.
    small_data = prepare_small_data(tmp_path / "real", [2, 2, 0, 0, 0])
    images = write_labelled_images(tmp_path / "correct", np.arange(200) % 5)
    result = benchmark("grading", small_data, synthetic=images, recipe="smoke", ratios=[1])
    assert result["verdict"] == "helps"
    assert "no lineage" in result["caveats"][0]


def test_shuffled_labels_never_help(small_data, tmp_path):
    labels = np.random.default_rng(0).permutation(200) % 5
    images = write_labelled_images(tmp_path / "shuffled", labels)
    result = benchmark("grading", small_data, synthetic=images, recipe="smoke", ratios=[0.25, 1])
    verdicts = {
        name: arm["gains"]["held out"]["qwk"]["verdict"]
        for name, arm in result["arms"].items()
        if arm["kind"] == "synthetic"
    }
    assert "helps" not in verdicts.values() and verdicts["synthetic only"] == "harms"


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("flag", "mode"),
    [
        ("--frozen", {"fine_tune": False}),
        ("--partial", {"partial": True}),
        ("--fine-tune", {"fine_tune": True}),
    ],
)
def test_arms_take_equal_steps_and_resume(data, generated_set, monkeypatch, flag, mode):
    train_network, step_counts = classifier.train_network, []

    def interrupt_fifth_run(name, network, task, schedule, *arguments):
        step_counts.append(schedule.steps)
        if len(step_counts) == 5:
            raise KeyboardInterrupt
        return train_network(name, network, task, schedule, *arguments)

    monkeypatch.setattr(classifier, "train_network", interrupt_fifth_run)
    options = {"synthetic": generated_set, "ratios": [1], "steps": 2, **mode}
    with pytest.raises(KeyboardInterrupt):
        benchmark("grading", data, **options)
    result = benchmark("grading", data, **options)
    assert len(result["arms"]) == 6 and sum(step_counts) - 2 == 6 * 3 * 2
    assert result["caveats"] == []
    assert Path(result["path"], "gains.png").exists()
    assert json.loads(Path(result["path"], "table.json").read_text())["arms"] == result["arms"]
    card = Path(publish(generated_set, dry_run=True)["path"], "README.md").read_text()
    assert f"{flag} --steps 2 --seeds 3 --ratio 1" in card


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "coat_tiny"])
def test_token_map_and_multi_branch_backbones_are_pooled(name):
    backbone = PooledBackbone(name, pretrained=False)
    assert backbone(torch.zeros(1, 3, 64, 64)).shape == (1, backbone.feature_width)


def test_a_split_resnet_computes_its_third_stage():
    backbone = PooledBackbone("resnet10t", pretrained=False).eval()
    images, split = torch.randn(2, 3, 64, 64), backbone.split_stages()
    [maps] = backbone.network.forward_intermediates(
        backbone.standardize(images), indices=[3], intermediates_only=True
    )
    expected = torch.cat([maps.mean((2, 3)), maps.amax((2, 3))], 1)
    assert torch.allclose(split.trained(split.frozen(images)), expected, atol=1e-5)
    assert split.feature_width == expected.shape[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"backbone": "test_vit"}, "needs a ResNet"), ({"fine_tune": False}, "cannot be combined")],
)
def test_invalid_partial_fine_tuning_is_refused(data, generated_set, options, message):
    with pytest.raises(UserError, match=message):
        benchmark("grading", data, synthetic=generated_set, partial=True, **options)


def test_clinic_subset_reports_extra_real_data_of_generator(data, model, small_data):
    options = {"model": model, "clinic": 70, "other_real": small_data, "n": 10}
    result = benchmark("grading", data, **options, **FAST_OPTIONS)
    totals = {name: sum(counts) for name, counts in result["counts"].items()}
    assert 68 < totals["real"] + totals["validation"] <= 70
    assert totals["held out"] == sum(read_manifest(data, DataManifest).counts["test"])
    assert "real + other real 1:1" in result["arms"]
    assert "real photographs besides the baseline's" in result["caveats"][-1]
    assert "--clinic 70" in Path(result["set"], "README.md").read_text()


@pytest.mark.parametrize("role", ["generator", "generator's parent", "filter"])
def test_leak_through_lineage_is_rejected(
    data, generated_set, training_photos, small_data, tmp_path, role
):
    manifest_path = shutil.copytree(generated_set, tmp_path / "set") / "manifest.json"
    manifest = json.loads(manifest_path.read_text())
    leaked = manifest["model"]
    unrelated = leaked | {"files": {}, "data": leaked["data"] | {"checksum": "another"}}
    parent = {"name": "smoke", "license": None, "files": leaked["files"], "data": leaked["data"]}
    lineages = {
        "generator": {},
        "generator's parent": {"model": unrelated | {"parents": [parent]}},
        "filter": {"model": unrelated, "filter_model": leaked | {"thresholds": {}}},
    }
    manifest_path.write_text(json.dumps(manifest | lineages[role]))
    shutil.copytree(data, tmp_path / "workspace/data/training")
    options = {"synthetic": manifest_path.parent, "tests": training_photos}
    with pytest.raises(UserError, match=f"was seen by the {role}, as are 11 more"):
        benchmark("grading", small_data, **options, **FAST_OPTIONS)


def test_leak_is_found_by_copy_index_without_training_data(model, training_photos, small_data):
    with pytest.raises(UserError, match="was seen by the generator"):
        benchmark("grading", small_data, model=model, n=5, tests=training_photos, **FAST_OPTIONS)


def test_leak_is_found_by_source_name_without_copy_index(training_photos, small_data, tmp_path):
    public_source = shutil.copytree(training_photos, tmp_path / "IDRiD")
    with pytest.raises(UserError, match="images of IDRiD, on which the generator was trained"):
        benchmark("grading", small_data, tests=public_source, **STARTER_OPTIONS, **FAST_OPTIONS)


def test_automatic_split_is_not_exempt_like_official_split(tmp_path):
    unsplit_source = write_graded_directory(tmp_path / "IDRiD", [20, 0, 0, 0, 20])
    with pytest.raises(UserError, match="'held out' has images of IDRiD"):
        benchmark("grading", unsplit_source, **STARTER_OPTIONS, **FAST_OPTIONS)


def test_test_images_in_training_pools_are_rejected(
    data, training_photos, small_data, generated_set
):
    options = {"tests": training_photos, **FAST_OPTIONS}
    with pytest.raises(UserError, match="is among the synthetic images"):
        benchmark("grading", small_data, synthetic=training_photos, recipe="smoke", **options)
    with pytest.raises(UserError, match="is among the real images"):
        benchmark("grading", data, synthetic=generated_set, **options)


def test_arms_are_selected_on_validation_only():
    grades = torch.arange(100) % 5
    pool = ImagePool("", FundusDataset(None, grades, grades, None, torch.arange(100)))
    correct = grades[:, None] - torch.arange(4) - 0.5
    arms = plan_arms({"real": grades, "synthetic": grades}, [1])
    logits = {arm.name: [{"validation": -correct, "held out": correct}] * 3 for arm in arms}
    logits["real"] = [{"validation": correct, "held out": correct}] * 3
    logits["synthetic only"] = [{"validation": correct, "held out": -correct}] * 3
    comparison = compare_arms(arms, logits, {"validation": pool, "held out": pool}, ICDR)
    assert (comparison["baseline"], comparison["chosen"]) == ("real", "synthetic only")
    assert comparison["verdict"] == "harms"


def test_top_up_arm_uses_public_sampler_and_shares_runs_with_equal_arm():
    grades = {"real": torch.tensor([0] * 6 + [1, 2, 2, 3, 4]), "synthetic": torch.arange(15) % 5}
    arms = {arm.name: arm for arm in plan_arms(grades, [0.25, 1])}
    top_up = arms.pop("real + synthetic top-up")
    expected = create_mixed_sampler(*grades.values()).weights
    assert torch.cat([*top_up.phases[0].values()]).tolist() == expected.tolist()
    assert top_up.fingerprint == arms["real + synthetic 1:0.25"].fingerprint
    assert len({arm.fingerprint for arm in arms.values()}) == len(arms)


@pytest.mark.parametrize(
    "options", [{"seeds": 2}, {"ratios": [0]}, {"steps": 1}, {"clinic": 10**6}, {"backbone": "no"}]
)
def test_invalid_options_are_rejected(data, model, options):
    with pytest.raises(UserError):
        benchmark("grading", data, model=model, **options)
