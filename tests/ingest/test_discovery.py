"""Public downloads and other layouts, by their file names and tables."""

import time

import pytest
from prepared_data import discover, discover_grades, discover_metadata, write_files

from synthfundus import UserError
from synthfundus.ingest.attribution import describe_sources


def list_credits(root, *sources, terms=None):
    records = [record for record in discover(root, *sources).records if not record.rejection_reason]
    credits = describe_sources(records, terms and {root: terms}).values()
    return [(credit.name, credit.terms) for credit in credits]


def test_idrid_training_and_test_directories_reuse_file_names(tmp_path):
    tables = {
        "2. Truth/a. Grading_Training Labels.csv": "Image name,Retinopathy grade,,,\nX_1,3,,,\n",
        "2. Truth/b. Grading_Testing Labels.csv": "Image name,Retinopathy grade\nX_1,0\n",
    }
    images = "1. Images/a. Training Set/X_1.jpg", "1. Images/b. Testing Set/X_1.jpg"
    write_files(tmp_path, *images, **tables)
    assert list(discover_metadata(tmp_path).values()) == [(3, None, "train"), (0, None, "test")]


def test_kaggle_eyepacs_download(tmp_path):
    root = tmp_path / "diabetic-retinopathy-detection"
    tables = {
        "trainLabels.csv": "image,level\n10_left,1\n10_right,2\n11_left,0\n",
        "sampleSubmission.csv": "image,level\n12_left,0\n",
    }
    images = "sample/10_left", "test/12_left", "train/10_left", "train/10_right"
    write_files(root, *(f"{name}.jpeg" for name in images), **tables)
    expected = ["no_grade", "no_grade", (1, "10", None), (2, "10", None)]
    assert list(discover_metadata(root).values()) == expected
    assert list_credits(root) == [("EyePACS", "Kaggle competition rules")]
    write_files(root, **{"retinopathy_solution.csv": "image,level,Usage\n12_left,4,Private\n"})
    expected = ["no_grade", (4, "12", "test"), (1, "10", "train"), (2, "10", "train")]
    assert list(discover_metadata(root).values()) == expected


def test_deepdrid_download(tmp_path):
    header = "patient_id,image_id,image_path,left_eye_DR_Level,right_eye_DR_Level,patient_DR_Level"
    for patient, name in ((1, "regular-fundus-training"), (2, "regular-fundus-validation")):
        rows = [
            f"{patient},{patient}_{eye}1,\\{name}\\{patient}\\{patient}_{eye}1.jpg,{grades},4"
            for eye, grades in (("l", "0,"), ("r", ",4"))
        ]
        images = (f"Images/{patient}/{patient}_{eye}1.jpg" for eye in "lr")
        table = {f"{name}.csv": "\n".join([header, *rows])}
        write_files(tmp_path / "regular_fundus_images" / name, *images, **table)
    tables = {"Challenge1_labels.csv": "image_id,DR_Levels\n3_l1,2\n"}
    tables["Challenge1_upload.csv"] = "image_id,DR_Level\n3_l1,0\n"
    directory = tmp_path / "regular_fundus_images/Online-Challenge1&2-Evaluation"
    write_files(directory, "Images/3/3_l1.jpg", **tables)
    table = {"t.csv": "image_id,DR_level\n9_l1,5\n"}
    write_files(tmp_path / "ultra-widefield_images", "9/9_l1.jpg", **table)
    assert list(discover_metadata(tmp_path, check_scale=True).values()) == [
        (2, "3", "test"),
        *((grade, "1", "train") for grade in (0, 4)),
        *((grade, "2", "validation") for grade in (0, 4)),
    ]
    assert list_credits(tmp_path) == [("DeepDRiD", "CC BY-SA 4.0")]
    assert [why.reason for why in discover(tmp_path).skipped.values()] == ["ultra_widefield"]


def test_ddr_download_needs_no_option(tmp_path):
    root = tmp_path / "DR_grading"
    for split, number, label in (("test", 1, 0), ("train", 2, 4), ("valid", 3, 2)):
        names = [f"007-000{number}-{suffix}.jpg" for suffix in ("000", "100")]
        table = {f"{split}.txt": f"{names[0]} {label}\n{names[1]} 5\n"}
        write_files(root, *(f"{split}/{name}" for name in names), **table)
    metadata = list(discover_metadata(root, check_scale=True).values())
    assert metadata[::2] == [(0, None, "test"), (4, None, "train"), (2, None, "validation")]
    assert set(metadata[1::2]) == {"no_grade"}


@pytest.mark.parametrize("uses_labels_option", [False, True])
def test_messidor_2_table_of_eye_pairs_links_patients(tmp_path, uses_labels_option):
    names = ["20051020_43808_0100_PP.png", "20051020_43832_0100_PP.png", "IM0001.JPG", "IM0002.JPG"]
    grades = "".join(
        f"{name.lower()},{grade},0,1\n" for name, grade in zip(names, "0142", strict=True)
    )
    tables = {
        "messidor-2.csv": "left;right\n{}; {}\n{}; {}\n".format(*names),
        "data.csv": "image_id,adjudicated_dr_grade,adjudicated_dme,adjudicated_gradable\n" + grades,
    }
    write_files(tmp_path, *(f"IMAGES/{name}" for name in names), **tables)
    records = discover(
        tmp_path, labels=tmp_path / "data.csv" if uses_labels_option else None
    ).records
    assert [record.grade for record in records] == [0, 1, 4, 2]
    assert records[0].patient == records[1].patient != records[2].patient == records[3].patient


def test_sibling_data_sets_use_their_own_tables(tmp_path):
    tables = {"a/t.csv": "image,grade\n1_left,1\n", "b/t.csv": "image,grade\n1_left,4\n"}
    write_files(tmp_path, "a/1_left.jpg", "b/1_left.jpg", **tables)
    expected = {"a/1_left.jpg": 1, "b/1_left.jpg": 4}
    assert discover_grades(tmp_path) == discover_grades(tmp_path, "a", "b") == expected
    assert [record.origin.name for record in discover(tmp_path, "a", "b").records] == ["a", "b"]


def test_sources_named_as_splits_form_one_data_set(tmp_path):
    write_files(tmp_path, "clinic_train/0/a.jpg", "clinic_holdout/0/b.jpg")
    metadata = discover_metadata(tmp_path, "clinic_train", "clinic_holdout")
    assert list(metadata.values()) == [(0, None, "test"), (0, None, "train")]


def test_validation_table_may_describe_the_training_directory(tmp_path):
    tables = {"train.csv": "image,grade,Patient No\na,1,7\n", "val.csv": "image,grade\nb,2\n"}
    write_files(tmp_path, "train_images/a.jpg", "train_images/b.jpg", **tables)
    assert list(discover_metadata(tmp_path).values()) == [
        (1, "7", "train"),
        (2, None, "validation"),
    ]


def test_file_list_gives_an_official_split(tmp_path):
    write_files(tmp_path, "0/a.jpg", "0/b.jpg", **{"splits/test.txt": "0/b.jpg\n"})
    assert list(discover_metadata(tmp_path).values()) == [(0, None, "train"), (0, None, "test")]


def test_only_public_data_sets_are_named_in_credits(tmp_path):
    images = "deepdrid-2022/0/1_l1", "grading/0/IDRiD_001", "mixed/0/IDRiD_001", "mixed/0/private"
    write_files(tmp_path, *(f"{name}.jpg" for name in images))
    assert list_credits(tmp_path, "deepdrid-2022", "grading", "mixed", terms="in-house") == [
        ("DeepDRiD", "CC BY-SA 4.0"),
        ("IDRiD", "CC BY 4.0"),
        ("Source 3", "in-house"),
    ]


def test_missing_files_that_a_table_names_are_reported(tmp_path):
    write_files(tmp_path, "a.jpg", "b.pdf", **{"t.csv": "file,grade\na,0\nb.pdf,1\nc.jpg,2\n"})
    reasons = {path.name: why.reason for path, why in discover(tmp_path).skipped.items()}
    assert reasons == {"b.pdf": "unreadable", "c.jpg": "missing_file"}


def test_archives_get_a_message_to_unpack_them(tmp_path):
    write_files(tmp_path, "packed/train.zip.001", "half/a.jpg", "half/labels.csv.zip")
    for source in ("packed", "packed/train.zip.001", "half"):
        with pytest.raises(UserError, match="unpack"):
            discover(tmp_path, source)


def test_matching_is_fast_when_patient_directories_reuse_file_names(tmp_path):
    expected = {f"p{n // 2}/{('OD', 'OS')[n % 2]}.jpg": n % 5 for n in range(2000)}
    table = "path,grade\n" + "".join(f"{name},{grade}\n" for name, grade in expected.items())
    write_files(tmp_path, *expected, **{"t.csv": table})
    start = time.process_time()
    assert discover_grades(tmp_path) == expected
    assert time.process_time() - start < 10  # Comparing every row with every file takes minutes.
