from collections import defaultdict
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps
from prepared_data import read_rejection_reasons, read_samples_by_file, read_splits_by_file
from procedural_fundus import render_photograph, save_photograph, write_graded_directory

from synthfundus import UserError, prepare
from synthfundus.datasets.prepared import PreparedDataset
from synthfundus.datasets.splits import DEFAULT_SPLIT_FRACTIONS, split_groups
from synthfundus.ingest import pipeline
from synthfundus.ingest.lookup import resolve_cached_dataset, resolve_dataset
from synthfundus.storage.workspace import Workspace


def test_patients_are_split_whole_with_every_grade_in_every_split(data):
    manifest = PreparedDataset.open(data).manifest
    assert (manifest.kept, manifest.rejected) == (280, 0)
    assert manifest.counts["test"] == manifest.counts["validation"] == [8, 6, 6, 4, 4]
    splits_by_patient = defaultdict(set)
    for name, split in read_splits_by_file({"path": data}).items():
        splits_by_patient[name.split("_")[0]].add(split)
    assert {len(splits) for splits in splits_by_patient.values()} == {1}
    assert Image.open(data / "contact_sheet.png").height > 1000


def test_prepared_data_opens_in_datasets(data):
    row = datasets.load_dataset(str(data), split="validation")[0]
    assert (row["image"].size, row["label"]) == ((64, 64), int(row["file"][0]))


def test_every_rejection_is_logged_and_does_not_stop_the_run(tmp_path):
    root = write_graded_directory(tmp_path / "eyes", [2] * 5)
    darkened = ImageEnhance.Brightness(render_photograph(0)).enhance(0.7)
    darkened.resize((260, 150)).save(root / "0/again.jpg")
    ImageOps.mirror(render_photograph(1)).save(root / "0/mirror.png")
    save_photograph(root / "1/one.jpg", 77)
    save_photograph(root / "3/three.jpg", 77)
    content = save_photograph(tmp_path / "complete.jpg", 78).read_bytes()
    (root / "2/truncated.jpg").write_bytes(content[:2000])
    (root / "2/link.jpg").symlink_to(tmp_path / "absent.jpg")
    Image.new("RGB", (99, 99)).save(root / "2/black.png")
    Image.new("RGB", (99, 99), (160, 80, 40)).save(root / "2/blank.png")
    Image.new("RGB", (9, 9)).save(root / "2/icon.png")
    save_photograph(root / "unsorted.jpg", 79)
    result = prepare(root, size=64)
    assert (result["kept"], result["rejected"]) == (10, 10)
    assert read_rejection_reasons(result) == {
        "again.jpg": "duplicate",
        "mirror.png": "duplicate",
        "one.jpg": "conflicting_duplicate",
        "three.jpg": "conflicting_duplicate",
        "truncated.jpg": "unreadable",
        "link.jpg": "unreadable",
        "black.png": "no_field_of_view",
        "blank.png": "low_quality",
        "icon.png": "too_small",
        "unsorted.jpg": "no_grade",
    }


def test_official_test_split_stays_complete_and_shares_no_patient(tmp_path):
    for name, seed in {
        "train/0/1_left": 1,
        "train/0/2_left": 2,
        "test/0/2_right": 3,
        "train/0/3_left": 4,
        "test/0/4_left": 4,
    }.items():
        save_photograph(tmp_path / "a" / f"{name}.jpg", seed)
    save_photograph(tmp_path / "b/0/9_left.jpg", 3)
    save_photograph(tmp_path / "b/0/9_right.jpg", 5)
    result = prepare(tmp_path / "a", tmp_path / "b", size=64)
    assert read_splits_by_file(result) == {
        "train/0/1_left.jpg": "train",
        "test/0/2_right.jpg": "test",
        "test/0/4_left.jpg": "test",
        "0/9_right.jpg": "test",
    }
    assert read_rejection_reasons(result)["2_left.jpg"] == "straddles_splits"


@pytest.mark.parametrize("size", [(216, 180), (170, 180)], ids=["circle", "ellipse"])
def test_rotated_and_flipped_copies_share_a_group_whatever_their_names(tmp_path, size):
    (tmp_path / "0").mkdir()
    for seed in range(8):
        image = ImageOps.expand(render_photograph(seed), 20).resize(size)
        rotated = [image.rotate(angle, Image.Resampling.BILINEAR) for angle in (13 + seed, 120)]
        for number, copy in enumerate([image, *rotated, ImageOps.flip(image)]):
            copy.save(tmp_path / f"0/x{4 * seed + number}.png")
    samples = read_samples_by_file(prepare(tmp_path, size=32))
    pairs = {(int(name[3:-4]) // 4, sample.columns["group"]) for name, sample in samples.items()}
    assert len(samples) == 32
    assert len(pairs) == len({group for _, group in pairs}) == 8


def test_rerun_reuses_its_directory_until_the_photographs_change(tmp_path, capsys):
    root = write_graded_directory(tmp_path / "eyes", [2, 2, 2, 0, 2])
    first = prepare(root, size=64)
    assert "No training image has grade 3" in capsys.readouterr().err
    assert prepare(root, size=64) == first
    save_photograph(root / "4/new.jpg", 99, 4)
    assert prepare(root, size=64)["kept"] == first["kept"] + 1
    with pytest.raises(UserError, match="other settings"):
        prepare(root, size=64, out=first["path"])


def test_interrupted_run_resumes_with_the_same_result(tmp_path, monkeypatch):
    root = write_graded_directory(tmp_path / "eyes", [2] * 5)
    expected = prepare(root, size=32, out=tmp_path / "expected")
    preprocess_record, grades = pipeline.preprocess_record, []

    def preprocess_until_interrupted(record, **options):
        if record.grade == 3 and 3 not in grades:
            grades.append(3)
            raise KeyboardInterrupt
        grades.append(record.grade)
        return preprocess_record(record, **options)

    monkeypatch.setattr("synthfundus.runtime.threads.MAX_THREADS", 1)
    monkeypatch.setattr(pipeline, "preprocess_record", preprocess_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        prepare(root, size=32)
    first_run_count = len(grades)
    resumed = prepare(root, size=32)
    assert grades[first_run_count:] == [3, 3, 4, 4]
    assert read_samples_by_file(resumed) == read_samples_by_file(expected)
    assert not list(Path(resumed["path"]).glob("*sqlite*"))


def test_dry_run_reports_provenance_without_decoding_or_writing(tmp_path, workspace, monkeypatch):
    root = write_graded_directory(tmp_path / "eyes", [2] * 5)
    (root / "ids.csv").write_text("image,MRN\n0_left,A\n")
    monkeypatch.setattr(Image, "open", None)
    result = prepare(root, dry_run=True, terms="in-house")
    assert (result["path"], result["counts"]) == (None, {"automatic": [2] * 5})
    assert result["provenance"] == {
        "grades": {"directory names": 10},
        "patients": {"column 'MRN' of ids.csv": 1, "file names": 9},
        "splits": {"automatic": 10},
    }
    assert not workspace.exists()


def test_later_commands_keep_the_terms_of_a_raw_directory(tmp_path):
    root = write_graded_directory(tmp_path / "eyes", [2, 0, 0, 0, 2])
    result = prepare(root, size=32, terms="in-house")
    assert resolve_dataset(Workspace(), [root], 32).path == Path(result["path"])
    assert resolve_cached_dataset(Workspace(), [root], 48).manifest.sources[0].terms == "in-house"


def test_training_holds_out_whole_patients_when_there_is_no_validation_split(tmp_path):
    write_graded_directory(tmp_path / "eyes/train", [12] * 5)
    write_graded_directory(tmp_path / "eyes/test", [2] * 5, 500)
    dataset = PreparedDataset.open(Path(prepare(tmp_path / "eyes", size=64)["path"]))
    train, held_out = dataset.load_splits(32, tmp_path)
    assert (len(train), len(held_out)) == (50, 10)
    assert not np.isin(held_out.groups, train.groups).any()


def test_undersized_validation_split_is_enlarged(tmp_path):
    write_graded_directory(tmp_path / "eyes/train", [16] * 5)
    write_graded_directory(tmp_path / "eyes/val", [6], 500)
    dataset = PreparedDataset.open(Path(prepare(tmp_path / "eyes", size=64)["path"]))
    assert dataset.load_splits(32, tmp_path).held_out.grades.bincount().tolist() == [8, 2, 2, 2, 2]


@given(st.lists(st.integers(0, 4), min_size=1, max_size=300))
def test_every_grade_gets_about_its_training_fraction(grades):
    splits = split_groups({n: [grade] for n, grade in enumerate(grades)}, DEFAULT_SPLIT_FRACTIONS)
    for grade in set(grades):
        train_count = sum(grades[n] == grade and split == "train" for n, split in splits.items())
        assert train_count >= 1
        assert abs(train_count - 0.8 * grades.count(grade)) <= 1


def test_eyeq_keeps_only_good_photographs_of_the_source_that_it_rates(tmp_path, pair_sources):
    root = write_graded_directory(tmp_path / "eyes", [4, 0, 0, 0, 0])
    table = ",image,quality,DR_grade\n0,0_left.jpeg,0,0\n1,0_right.jpeg,1,0\n2,1_left.jpeg,2,0\n"
    (table_path := tmp_path / "q.csv").write_text(table)
    save_photograph(tmp_path / "same_names/4/0_right.jpg", 77)
    result = prepare(root, pair_sources[0], tmp_path / "same_names", eyeq=table_path, size=64)
    assert result["rejections"] == {"eyeq_usable": 1, "eyeq_reject": 1, "eyeq_unrated": 1}
    assert (result["kept"], "0/0_left.jpg" in read_samples_by_file(result)) == (16, True)
    for text, message in (
        (table.replace("quality", "x"), "not an EyeQ"),
        (table.replace("_", "-"), "rates none"),
    ):
        table_path.write_text(text)
        with pytest.raises(UserError, match=message):
            prepare(root, eyeq=[table_path])
