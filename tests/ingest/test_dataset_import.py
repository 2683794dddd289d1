"""Hub ids, shard directories, `datasets` objects and DataFrames as inputs."""

import io
import json
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
from PIL import Image
from prepared_data import read_rejection_reasons, read_samples_by_file, read_splits_by_file
from procedural_fundus import render_pair, render_photograph, save_photograph

from synthfundus import UserError, prepare
from synthfundus.generation.reference_images import load_reference_index
from synthfundus.ingest.directory_source import open_image_source
from synthfundus.ingest.lookup import resolve_dataset, resolve_reference_dataset
from synthfundus.storage.workspace import Workspace

# In alphabetical order, as `imagefolder` numbers them, so that no index equals its grade.
CLASS_NAMES, GRADES = ["Mild", "Moderate", "No_DR", "Proliferate_DR", "Severe"], [1, 2, 0, 4, 3]
SPLITS = {"train": range(7), "test": range(7, 9)}
EXPECTED = {f"x{n}": (GRADES[n % 5], split) for split, seeds in SPLITS.items() for n in seeds}
CARD = "---\nlicense: cc-by-nc-4.0\n---\n"


def encode_image(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def build_dataset_dict():
    features = datasets.Features(
        image=datasets.Image(), label=datasets.ClassLabel(names=CLASS_NAMES)
    )

    def build_split(seeds):
        images = [{"bytes": encode_image(render_photograph(n)), "path": f"x{n}.png"} for n in seeds]
        columns = {"image": images, "label": [seed % 5 for seed in seeds]}
        return datasets.Dataset.from_dict(columns, features)

    return datasets.DatasetDict({split: build_split(seeds) for split, seeds in SPLITS.items()})


def write_parquet_directory(root):
    for split, dataset in build_dataset_dict().items():
        dataset.to_parquet(root / f"data/{split}-00000-of-00001.parquet")
    (root / "README.md").write_text(CARD)
    return root


def write_tar_directory(root):
    root.mkdir()
    for split, seeds in SPLITS.items():
        with webdataset.TarWriter(str(root / f"{split}-0.tar"), encoder=False) as writer:
            for seed in seeds:
                sample = {
                    "png": encode_image(render_photograph(seed)),
                    "cls": b"%d" % GRADES[seed % 5],
                }
                metadata = json.dumps({"patient": f"p{seed // 2 + seeds.start}"}).encode()
                writer.write({"__key__": f"x{seed}", "json": metadata, **sample})
    (root / "README.md").write_text(CARD)
    return root


def read_labels(result):
    samples, splits = read_samples_by_file(result), read_splits_by_file(result)
    return {Path(name).stem: (sample.label, splits[name]) for name, sample in samples.items()}


@pytest.mark.parametrize("write_directory", [write_parquet_directory, write_tar_directory])
def test_shard_directory_keeps_its_splits_classes_and_license(tmp_path, write_directory):
    root = write_directory(tmp_path / "shards")
    result = prepare(root, size=32)
    assert read_labels(result) == EXPECTED
    assert result["sources"][0]["terms"] == "cc-by-nc-4.0"
    assert resolve_dataset(Workspace(), [root], 32).path == Path(result["path"])
    if write_directory is write_tar_directory:
        assert result["provenance"]["patients"] == {"column 'patient' of columns.csv": 9}


def test_hub_id_serves_as_a_source_and_as_real_data(tmp_path, hub):
    root = write_parquet_directory(tmp_path / "upload")
    files = {p.relative_to(root).as_posix(): p.read_bytes() for p in root.rglob("*.*")}
    hub.create_repo("clinic/eyes", files=files)
    result = prepare("clinic/eyes", size=32)
    assert (read_labels(result), result["sources"][0]["terms"]) == (EXPECTED, "cc-by-nc-4.0")
    # The command line passes a path.
    reference = resolve_reference_dataset(Workspace(), Path("clinic/eyes"), 32, None)
    assert read_labels({"path": reference.path}) == EXPECTED
    assert reference.manifest.sources[0].terms == "cc-by-nc-4.0"


def test_hub_repository_of_image_files(hub):
    files = {f"Severe/x{n}.png": encode_image(render_photograph(n)) for n in range(2)}
    hub.create_repo("clinic/files", files=files | {"README.md": CARD.encode()})
    result = prepare("clinic/files", size=32, terms="in-house")
    assert (result["counts"]["train"], result["sources"][0]["terms"]) == (
        [0, 0, 0, 2, 0],
        "in-house",
    )


def test_mistyped_local_path_is_not_sent_to_the_hub(tmp_path, hub, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="no dataset at clinic/absent"):
        prepare("clinic/absent")
    (tmp_path / "clinic").mkdir()
    hub.requests.clear()
    with pytest.raises(UserError, match="no directory at"):
        prepare("clinic/absent")
    assert not hub.requests


def test_dataset_objects():
    splits = build_dataset_dict()
    splits["train"].info.license = "cc0-1.0"
    result = prepare(splits, size=32)
    assert (read_labels(result), result["sources"][0]["terms"]) == (EXPECTED, "cc0-1.0")
    # A single dataset has no official split.
    result = prepare(splits["train"].with_format("torch"), dry_run=True)
    assert result["counts"] == {"automatic": [1, 2, 2, 1, 1]}


def test_dataset_with_a_mask_column():
    images, masks = zip(*map(render_pair, range(2)), strict=True)
    dataset = datasets.Dataset.from_dict({"image": images, "label": [*map(Image.fromarray, masks)]})
    assert sum(prepare(dataset, size=32)["pairs"].values()) == 2
    with pytest.raises(UserError, match="exactly one image column"):
        prepare(dataset.rename_column("label", "other"))


def test_plain_parquet_rows_cannot_read_local_files_or_escape_the_cache(tmp_path):
    local_file = save_photograph(tmp_path / "private.jpg", 1)
    images = [
        {"bytes": encode_image(render_photograph(0)), "path": "../../a.png"},
        {"bytes": None, "path": str(local_file)},
        {"bytes": b"corrupt", "path": "c.png"},
    ]
    (tmp_path / "shards").mkdir()
    pq.write_table(pa.table({"photo": images, "level": [0, 4, 4]}), tmp_path / "shards/0.parquet")
    result = prepare(tmp_path / "shards", size=32)
    assert list(read_samples_by_file(result)) == ["train/images/a.png"]
    assert read_rejection_reasons(result) == {"private": "missing_file", "c.png": "unreadable"}


def test_corrupt_shard_stops_the_run(tmp_path):
    root = write_parquet_directory(tmp_path / "shards")
    next(root.glob("data/test*")).write_bytes(b"corrupt")
    for _ in range(2):  # The first attempt must not leave a partial copy in the cache.
        with pytest.raises(UserError, match="does not load as Parquet"):
            prepare(root)


@pytest.mark.parametrize("index", [None, "image"])
def test_labels_may_be_a_data_frame(tmp_path, index):
    for seed in range(3):
        save_photograph(tmp_path / f"eyes/{seed}.jpg", seed)
    labels = pd.DataFrame({"image": ["2", "1", "0"], "grade": [0, None, 4]})
    labels = labels.set_index(index) if index else labels
    dataset = resolve_dataset(Workspace(), [tmp_path / "eyes"], 32, labels)
    result = prepare(tmp_path / "eyes", labels=labels, size=32)
    assert read_labels(result) == {"2": (0, "train"), "0": (4, "train")}
    assert Path(result["path"]) == dataset.path


def test_copy_search_indexes_the_images_inside_shards(tmp_path):
    save_photograph(tmp_path / "synthetic/Mild/a.jpg", 99)
    source = open_image_source(tmp_path / "synthetic")
    index = load_reference_index(Workspace(), write_tar_directory(tmp_path / "shards"), source)
    assert (index.record.count, index.record.sources[0].terms) == (9, "cc-by-nc-4.0")
