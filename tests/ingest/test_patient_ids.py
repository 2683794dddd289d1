import re
from collections import defaultdict

import pytest
from dicom_files import save_dicom
from PIL import Image
from prepared_data import discover, discover_metadata, write_files

from synthfundus import UserError, prepare


def write_clinic(root, template, patient_header=None):
    """Write two eyes of two visits for 12 patients, and return the file names of each patient."""
    groups, tables = defaultdict(set), defaultdict(lambda: f"image,grade,{patient_header or 'x'}\n")
    for index in range(48):
        patient, visit, side = index // 4 + 101, index // 2 % 2 + 1, index % 2
        eyes = {"eye": ("OD", "OS")[side], "side": "RL"[side], "word": ("RE", "LE")[side]}
        name = template.format(patient=patient, visit=visit, serial=index * 37 % 101, **eyes)
        write_files(root, name)
        groups[patient].add(name)
        directory, _, relative_name = name.partition("/") if patient_header else ("", "", name)
        tables[f"./{directory}/t.csv"] += f"{relative_name},{index % 5},{patient}\n"
    write_files(root, **tables)
    return sorted(map(sorted, groups.values()))


def list_patient_groups(root, **options):
    groups = defaultdict(list)
    for record in discover(root, **options).records:
        groups[record.origin, record.patient or record.path].append(record.get_relative_name(root))
    return sorted(map(sorted, groups.values()))


@pytest.mark.parametrize(
    "template",
    [
        "P{patient}_2023010{visit}_{eye}.jpg",
        "2023-01-0{visit}_{patient}_{word}.jpg",
        "{patient} 0{visit}.02.2023 {serial}.jpg",
        "{eye}_{patient}_{visit}.jpg",
        "site1_{patient}_visit{visit}_{eye}.jpg",
        "{patient}{side}{visit}.jpg",
        "patient{patient}_img{serial}.jpg",
        "{patient}/{visit}_{eye}.jpg",
        "2023010{visit}/{patient}/{eye}.jpg",
        "P{patient}/visit{visit}/{serial}.jpg",
        "visit{visit}/{word}/{patient}.jpg",
        "session{serial}/A{patient}_{visit}.jpg",
        "batch{visit}/{patient}_{eye}.jpg",
    ],
)
def test_patients_are_found_in_names(tmp_path, template):
    expected = write_clinic(tmp_path, template)
    assert list_patient_groups(tmp_path) == expected


@pytest.mark.parametrize(
    ("header", "column"), [("MRN", None), ("Pt No.", None), ("ID", None), ("Akte", "akte")]
)
def test_patients_are_linked_across_tables(tmp_path, header, column):
    expected = write_clinic(tmp_path, "year202{visit}/x{serial}.jpg", header)
    assert list_patient_groups(tmp_path, patient_column=column) == expected


def test_patient_pattern(tmp_path):
    expected = write_clinic(tmp_path, "x{serial}y{patient}.jpg")
    assert len(list_patient_groups(tmp_path)) == 48
    assert list_patient_groups(tmp_path, patient_pattern=re.compile(r"y(\d+)")) == expected
    for pattern, message in (("z(\\d)", "matches no photograph"), ("(", "is invalid")):
        with pytest.raises(UserError, match=f"--patient-pattern .* {message}"):
            prepare(tmp_path, patient_pattern=pattern)


def test_dicom_patient_id_counts_however_many_files_share_it(tmp_path):
    (tmp_path / "0").mkdir()
    for number in range(45):
        save_dicom(Image.new("RGB", (2, 2)), tmp_path / f"0/{number}.dcm", PatientID="P7")
    assert set(discover_metadata(tmp_path).values()) == {(0, "p7", None)}


def test_table_without_grades_gives_patients_and_fills_gaps_from_names(tmp_path):
    write_files(tmp_path, "0/7_left.jpg", "0/7_right.jpg", **{"ids.csv": "file,MRN\n7_left,A\n"})
    assert set(discover_metadata(tmp_path).values()) == {(0, "a", None)}


@pytest.mark.parametrize("template", ["fundus_left_{}", "IMG_20230103_1200{:02}"])
def test_prefix_of_every_file_is_not_a_patient(tmp_path, template):
    write_files(tmp_path, *(f"0/{template.format(number)}.jpg" for number in range(50)))
    assert set(discover_metadata(tmp_path).values()) == {(0, None, None)}


@pytest.mark.parametrize(
    "names",
    [
        ["0/a.jpg", "0/a_17.jpg", "0/a (2).jpg"],
        ["train/0/a.jpg", "val/0/a_zoom1.jpg", "val/0/aug_3_a.jpg"],
        ["train/0/a_png.rf.12ab.jpg", "test/0/a_png.rf.34cd.jpg"],
    ],
)
def test_augmented_copies_share_an_original_name(tmp_path, names):
    write_files(tmp_path, *names, names[0].replace("/a", "/b"))
    originals = {r.get_relative_name(tmp_path): r.original_name for r in discover(tmp_path).records}
    assert originals[names[0]] is not None
    assert {name for name in originals if originals[name] == originals[names[0]]} == set(names)
