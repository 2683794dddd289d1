"""A scale other than ICDR, from `prepare` through every command."""

import json
import shutil
from pathlib import Path

import pytest
from datasets import load_dataset
from procedural_fundus import write_graded_directory
from synthfundus_cli.app import app
from typer.testing import CliRunner

import synthfundus
from synthfundus import UserError

CLASSES = ["healthy", "referable"]
SHORT_SCHEDULES = {"student.sampling_rounds": 2} | {
    f"{name}.schedule.steps": 3 for name in ("autoencoder", "denoiser", "student", "discriminator")
}


def run_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def binary_photos(tmp_path_factory):
    root = write_graded_directory(tmp_path_factory.mktemp("binary") / "clinic", [50, 0, 0, 0, 40])
    for grade, name in zip("04", CLASSES, strict=True):
        (root / grade).rename(root / name)
    return root


@pytest.fixture(scope="module")
def binary_data(binary_photos):
    return synthfundus.prepare(binary_photos, classes="healthy,referable", size=64)["path"]


@pytest.fixture(scope="module")
def binary_model(binary_data):
    settings = SHORT_SCHEDULES | {"grader.schedule.steps": 100}
    return Path(synthfundus.train(binary_data, recipe="smoke", settings=settings)["path"])


@pytest.fixture(scope="module")
def binary_set(binary_model):
    return Path(synthfundus.generate(model=binary_model, n=24, no_filter=True)["path"])


def test_model_is_trained_and_calibrated_on_two_classes(binary_model):
    manifest = json.loads((binary_model / "manifest.json").read_text())
    assert manifest["recipe"]["classes"] == CLASSES
    assert len(manifest["data"]["training_counts"]) == 2
    assert manifest["components"]["grader"]["validation_metrics"]["qwk"] > 0.5
    assert manifest["thresholds"]["grade"] <= 0.5
    assert manifest["audit"]["mislabelled"]["rejected"]["grade"] > 0.7
    card = (binary_model / "README.md").read_text()
    assert "classes healthy, referable" in card and "--stage 1 --n" in card


def test_set_declares_its_classes(binary_set, binary_data, tmp_path):
    images = load_dataset(str(binary_set), split="train")
    assert images.features["label"].names == CLASSES and list(images["label"]) == [0, 1] * 12
    card = (binary_set / "README.md").read_text()
    assert "0 healthy, 1 referable" in card and "retinopathy" not in card
    assert "A label can be wrong." in card and "grades 1 and 4" not in card
    for source in (binary_set, binary_data):
        exported = synthfundus.export(source, out=tmp_path / Path(source).name)
        assert len(exported["counts"]) == 2
    assert sorted(p.name for p in (tmp_path / binary_set.name).glob("[0-9]")) == ["0", "1"]


def test_stage_and_top_up_use_the_scale(binary_model, binary_photos):
    options = {"model": binary_model, "no_filter": True}
    assert synthfundus.generate(stage="Referable", n=2, **options)["counts"] == [0, 2]
    assert synthfundus.generate(top_up=binary_photos, **options)["counts"] == [10, 10]
    for stage in (2, "severe"):
        with pytest.raises(UserError, match="from 0 to 1 or one of healthy, referable"):
            synthfundus.generate(stage=stage, **options)


def test_evaluate_and_filter_read_a_plain_directory(binary_model, binary_data, tmp_path):
    images = write_graded_directory(tmp_path / "images", [12, 0, 0, 0, 12], 500_000)
    (images / "4").rename(images / "referable")
    report = synthfundus.evaluate(images, real=binary_data, extractor="untrained")
    assert report["classes"] == CLASSES and report["set"]["counts"] == [12, 12]
    assert len(report["grades"]["set"]["confusion"]) == 2
    assert "1 referable" in Path(report["path"], "report.html").read_text()
    filtered = synthfundus.filter(images, model=binary_model)
    assert filtered["candidates"] == [12, 12] and min(filtered["counts"]) > 0


def test_sweep_counterfactual_and_benchmark_print_two_grades(
    binary_model, binary_set, binary_data, binary_photos
):
    sweep = run_cli("sweep", "--model", binary_model, "--n", 2, "--divisions", 2)
    assert sweep.splitlines()[0].split() == ["Severity", "Predicted", "0", "1", "Mean", "score"]
    photograph = next((binary_photos / "healthy").iterdir())
    edits = synthfundus.counterfactual(photograph, model=binary_model, stage="healthy")
    assert len(edits["scores"]) == 2
    options = ["--synthetic", binary_set, "--steps", 2, "--ratio", 0.25]
    header = run_cli("benchmark", "grading", binary_data, *options).splitlines()[0]
    assert header.split()[-5:] == ["AUROC", "any", "Recall", "0", "1"]


def test_icdr_model_is_fine_tuned_to_two_classes(model, binary_data):
    settings = SHORT_SCHEDULES | {"grader.schedule.steps": 3}
    del settings["autoencoder.schedule.steps"]
    child = synthfundus.train(binary_data, from_=model, settings=settings)["path"]
    assert synthfundus.generate(model=child, n=4, no_filter=True)["counts"] == [2, 2]


@pytest.mark.parametrize("command", ["evaluate", "filter", "top_up", "benchmark"])
def test_different_scales_are_rejected(command, binary_set, binary_data, data, model):
    calls = {
        "evaluate": lambda: synthfundus.evaluate(binary_set, real=data, extractor="untrained"),
        "filter": lambda: synthfundus.filter(binary_set, model=model),
        "top_up": lambda: synthfundus.generate(model=model, top_up=binary_data),
        "benchmark": lambda: synthfundus.benchmark("grading", binary_data, model=model),
    }
    with pytest.raises(UserError, match="has the classes"):
        calls[command]()


def test_icdr_labels_need_a_mapping_to_two_classes(photos):
    with pytest.raises(UserError, match="--grades HEALTHY,REFERABLE"):
        synthfundus.prepare(photos, classes=CLASSES, dry_run=True)
    result = synthfundus.prepare(photos, classes=CLASSES, grades="0+1,2+3+4", dry_run=True)
    assert result["counts"] == {"automatic": [140, 140]}


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        (["0", "1", "1"], "no,yes", [1, 2]),
        (["Non-referable", "referable", "NA"], "non_referable,referable", [1, 1]),
        (["0", "9", "j"], "a,b,c,d,e,f,g,h,i,j", [1, *[0] * 8, 2]),
        (["healthy", "referrable", "referable"], "healthy,referable", "has the grade 'referrable'"),
        (["1", "2", "2"], "low,medium,high", "may start at 1"),
        (["0", "1", "1"], None, "--classes healthy,referable"),
    ],
)
def test_table_labels_are_names_or_indices(binary_photos, tmp_path, labels, classes, expected):
    paths = sorted((binary_photos / "healthy").iterdir())[:3]
    (source := tmp_path / "source").mkdir()
    rows = [f"{Path(shutil.copy(p, source)).name},{x}" for p, x in zip(paths, labels, strict=True)]
    (source / "labels.csv").write_text("\n".join(["image,label", *rows]))
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            synthfundus.prepare(source, classes=classes, dry_run=True)
    else:
        result = synthfundus.prepare(source, classes=classes, dry_run=True)
        assert result["counts"] == {"automatic": expected}


@pytest.mark.parametrize("classes", ["a", "a,A", "0,1", "a,<b>", "a,", list("abcdefghijk")])
def test_invalid_classes_are_rejected(binary_photos, classes):
    with pytest.raises(UserError, match="--classes"):
        synthfundus.prepare(binary_photos, classes=classes, dry_run=True)
