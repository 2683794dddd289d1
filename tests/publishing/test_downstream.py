"""Downstream use of a set, mostly without importing synthfundus."""

import csv
import re
import runpy
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image
from procedural_fundus import save_photograph, write_graded_directory
from torchvision.datasets import ImageFolder

from synthfundus import UserError, evaluate, export, generate, prepare, publish
from synthfundus.storage.manifests import SetManifest
from synthfundus.storage.outputs import read_manifest
from synthfundus.storage.shards import get_shard_paths, read_samples

REPO = "researcher/eyes"
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def images(model):
    return Path(generate(model=model, n=30, no_filter=True)["path"])


@pytest.fixture(scope="module")
def pairs(pair_model):
    return Path(generate(model=pair_model, pairs=True, n=5, no_filter=True)["path"])


@pytest.fixture
def run_script(monkeypatch, capsys):
    def run(script, *arguments):
        assert "synthfundus" not in script.read_text()
        monkeypatch.setattr("sys.argv", [script.name, *map(str, arguments)])
        capsys.readouterr()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            runpy.run_path(str(script), run_name="__main__")
        return capsys.readouterr().out

    return run


def read_set_samples(directory):
    return list(read_samples(get_shard_paths(directory, read_manifest(directory, SetManifest))))


@pytest.mark.parametrize(
    ("script", "kind", "format"),
    [
        ("classifier_datasets", "images", "parquet"),
        ("classifier_webdataset", "images", "webdataset"),
        ("segmenter", "pairs", "parquet"),
    ],
)
def test_examples_train_on_a_published_set(hub, request, run_script, script, kind, format):
    publish(request.getfixturevalue(kind), repo=REPO, format=format)
    output = run_script(ROOT / "examples" / f"{script}.py", REPO, 4)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert len(losses) == 4 and losses[-1] < losses[0]


@pytest.mark.parametrize("format", ["parquet", "webdataset"])
def test_card_snippet_and_script_run(hub, images, run_script, tmp_path, format):
    publish(images, repo=REPO, format=format)
    snapshot = Path(snapshot_download(REPO, repo_type="dataset"))
    card, names = (snapshot / "README.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", card, re.S)[1], names)
    assert len(names["images"]) == 30
    script, repo = re.search(r"python (\S+) (\S+) PHOTOS", card).groups()
    for split, seed in (("train", 30_000), ("test", 40_000)):
        write_graded_directory(tmp_path / split, [4] * 5, seed)
    output = run_script(snapshot / script, repo, tmp_path, "--untrained", "--backbone", "resnet10t")
    assert float(re.search(r"QWK: real (\S+),", output)[1]) > 0.3
    assert output.endswith(("helps\n", "harms\n", "no evidence\n"))


def test_card_includes_evaluation_without_file_names(hub, images, data, tmp_path):
    set_copy = shutil.copytree(images, tmp_path / "set")
    report = evaluate(set_copy, real=data, extractor="untrained")
    assert evaluate(set_copy, real=data, extractor="untrained")["path"] == report["path"]
    publish(set_copy, repo=REPO)
    snapshot = Path(snapshot_download(REPO, repo_type="dataset"))
    for card in (set_copy / "README.md", snapshot / "README.md"):
        assert card.read_text().count(f"): **{report['verdict']}**") == 1
        assert "--extractor untrained" in card.read_text()
    assert not re.search(r"clinic|\.jpg|/", (snapshot / "results.json").read_text())


def test_image_folder_reads_every_label_and_pixel(pairs):
    directory, samples = Path(export(pairs)["path"]), read_set_samples(pairs)
    loaded = [(np.asarray(image).tobytes(), label) for image, label in ImageFolder(directory)]
    assert sorted(loaded) == sorted((s.decode_image().tobytes(), s.label) for s in samples)
    with (directory / "labels.csv").open() as table:
        for row, sample in zip(csv.DictReader(table), samples, strict=True):
            assert (int(row["label"]), int(row["seed"])) == (sample.label, sample.columns["seed"])
            assert np.array_equal(
                Image.open(directory / row["mask"]).convert("L"), sample.decode_mask()
            )


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ("classifier_datasets", "images"),
        ("classifier_webdataset", "images"),
        ("segmenter", "pairs"),
    ],
)
def test_examples_accept_a_local_webdataset_export(request, run_script, script, kind):
    directory = export(request.getfixturevalue(kind), format="webdataset")["path"]
    output = run_script(ROOT / "examples" / f"{script}.py", directory, 1)
    assert 0 < float(re.fullmatch(r"epoch 0: loss (\S+)\n", output)[1]) < 10


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("kind", ["pairs", "pair_data"])
def test_webdataset_export_round_trips(request, kind, streaming):
    source = request.getfixturevalue(kind)
    result = export(source, format="webdataset")
    loaded = datasets.load_dataset(result["path"], streaming=streaming)
    assert sum(len(list(rows)) for rows in loaded.values()) == result["count"] > 0
    for split, rows in loaded.items():
        shards = sorted((source / "data").glob(f"{split}-*.parquet"))
        graded_samples = [sample for sample in read_samples(shards) if sample.label >= 0]
        for row, sample in zip(rows, graded_samples, strict=True):
            assert np.array_equal(row["png"], sample.decode_image())
            assert np.array_equal(row["mask.png"], sample.decode_mask())
            assert row["cls"] == sample.label
            if result["real"]:
                assert row["json"]["original"] == sample.columns["file"]
            else:
                assert row["json"] == sample.columns


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_second_export_keeps_edits_and_duplicates_nothing(images):
    first = export(images)
    directory = Path(first["path"])
    moved = min((directory / "3").iterdir())
    moved.rename(directory / "4" / moved.name)
    min((directory / "0").iterdir()).unlink()
    (directory / "labels.csv").write_text("edited")
    edited = read_tree(directory)
    assert export(images) == first
    assert read_tree(directory) == edited


def test_interrupted_export_shows_no_partial_output_and_resumes(images, tmp_path, monkeypatch):
    def read_then_interrupt(paths):
        yield next(read_samples(paths))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("synthfundus.publishing.local_export.read_samples", read_then_interrupt)
        export(images, out=tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").glob("[!.]*")] == ["manifest.json"]
    assert len(ImageFolder(export(images, out=tmp_path / "out")["path"])) == 30


def test_unknown_export_format_is_named():
    with pytest.raises(UserError, match="--format must be imagefolder or webdataset, got 'zip'"):
        export(format="zip")


def test_missing_grade_does_not_shift_labels(model):
    generate(model=model, n=2, stage=3, no_filter=True)
    directory = export()["path"]
    assert ImageFolder(directory, allow_empty=True).targets == [3, 3]
    with pytest.raises(FileNotFoundError):
        ImageFolder(directory)


def test_real_photographs_export_cropped_and_are_not_publishable(tmp_path):
    photos = write_graded_directory(tmp_path / "eyes", [2] * 5)
    for grade in range(5):
        save_photograph(tmp_path / "eyes" / f"=cmd{grade}.jpg", 50 + grade, grade)
    names = [file.relative_to(photos) for file in photos.rglob("*.jpg")]
    lines = [
        f"{name.name},{name.stem[-1] if name.stem[0] == '=' else name.parent}" for name in names
    ]
    (tmp_path / "grades.csv").write_text("\n".join(["image,grade", *lines]))
    result = export(prepare(photos, labels=tmp_path / "grades.csv", size=64)["path"])
    with Path(result["path"], "labels.csv").open() as table:
        rows = list(csv.DictReader(table))
    assert sum(row["original"].startswith("'=") for row in rows) == 5
    loaded = ImageFolder(Path(result["path"], "train"), allow_empty=True)
    assert loaded[0][0].size == (64, 64)
    assert loaded.targets == sorted(int(row["label"]) for row in rows if row["split"] == "train")
    with pytest.raises(UserError):
        publish(result["path"], dry_run=True)
