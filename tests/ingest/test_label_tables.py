import json
import struct
import tracemalloc
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from prepared_data import discover, discover_grades, discover_metadata, write_files

from synthfundus import UserError

ONE_HOT = "filename, Mild, Moderate, No_DR, Severe\n007.jpg, 0, 1, 0, 0\nb.jpeg, 0, 0, 1, 0\n"


@pytest.mark.parametrize(
    "table",
    [
        "image,grade\n007,2\nb,0\n",
        "\ufeffImage Name ; DR Grade;;\r\n007.JPG;2,0;;\r\n;;;\r\nB;No DR;;\r\n",
        "Screening, 2020\n\nid_code\tdiagnosis\n007.png\t2.0\n\nb\t0\nabsent\t4\n",
        ",,\n,ID,Grade\n,7.0,2\n,b,0\n,c,-1\n,d,Not gradable\n,e,?\n",
        "image,grade,grade name,DME grade,gradeable,grader\n007,2,Moderate,1,1,3\nb,0,,1,1,3\n",
        ',image,quality,DR_grade\n0,"eyes\\007.jpg",1,moderate\n1,b.jpeg,2,0\n',
        "007.jpg 2\nb.jpeg 0\n",
        "007,2\nb,0\n",
        "Aufnahme,grade\n007.jpg,2\nb.jpeg,0\n",
        "name,id,grade\nAnn,007,2\nBob,b,0\n",
        "image,left_eye_DR_Level,right_eye_DR_Level,patient_DR_Level\n007,2,,4\nb,,0,4\n",
        ONE_HOT,
        "image,grade\n7E+00,\uff12\nb,0E+00\n",
    ],
)
def test_table_dialects_give_the_same_labels(tmp_path, table):
    write_files(tmp_path, "eyes/007.jpg", "eyes/b.JPEG", "eyes/._b.jpg", **{"t.csv": table})
    expected = {"eyes/007.jpg": (2, None, None), "eyes/b.JPEG": (0, None, None)}
    assert discover_metadata(tmp_path) == expected
    assert discover_metadata(tmp_path, "eyes", labels=tmp_path / "t.csv") == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("padding_count", [0, 3000])
def test_excel_encodings_preserve_file_names(tmp_path, encoding, padding_count):
    write_files(tmp_path, "Müller_é.jpg", "b.jpg")
    text = "image\tgrade\n" + "b\t0\n" * padding_count + "Müller_é\t3\nb\t0\n"
    (tmp_path / "t.txt").write_text(text, encoding)
    assert discover_grades(tmp_path) == {"Müller_é.jpg": 3, "b.jpg": 0}


@pytest.mark.parametrize("text", ["1006", "01006.0", "1.006E+03", "1,006", "1\u00a0006", "1.006"])
def test_spreadsheet_formats_of_one_patient_id_are_equal(tmp_path, text):
    write_files(tmp_path, "a.jpg", **{"t.csv": f"image;grade;patient\na;2.000;{text}\n"})
    assert discover_metadata(tmp_path) == {"a.jpg": (2, "1006", None)}


def test_json_lines(tmp_path):
    rows = [{"file_name": "a.png", "label": 3}, {"label": None, "file_name": "b.png", "x": [1]}]
    write_files(tmp_path, "a.png", "b.png", **{"metadata.jsonl": "\n".join(map(json.dumps, rows))})
    assert discover_grades(tmp_path) == {"a.png": 3, "b.png": None}


def test_parquet_metadata(tmp_path):
    write_files(tmp_path, "a.png", "b.png")
    table = pa.table({"file_name": ["a.png", "b.png"], "label": [3, None]})
    pq.write_table(table, tmp_path / "metadata.parquet")
    assert discover_grades(tmp_path) == {"a.png": 3, "b.png": None}


def test_legacy_excel_workbook(tmp_path):
    write_files(tmp_path, "a.tif")
    records = [(0x09, struct.pack("<HH", 2, 0x10))]  # The start of a BIFF2 worksheet.
    for index, text in enumerate([b"Image name", b"Retinopathy grade", b"a.tif"]):
        records.append((0x04, struct.pack("<HH3xB", *divmod(index, 2), len(text)) + text))
    records += [(0x03, struct.pack("<HH3xd", 1, 1, 2.0)), (0x0A, b"")]
    content = b"".join(struct.pack("<HH", code, len(body)) + body for code, body in records)
    (tmp_path / "t.xls").write_bytes(content)
    assert discover_grades(tmp_path) == {"a.tif": 2}


def test_workbook_with_a_title_stripped_zeros_and_a_sheet_per_split(tmp_path):
    write_files(tmp_path, "007.jpg", "1.2.840.5.dcm", "c.jpg", "~$t.xlsx")
    workbook = openpyxl.Workbook()
    sheets = {
        "Train": [[None, 7, 2.0], [], [None, "c", "ungradable"]],
        "Test": [[None, "1.2.840.5", 0]],
    }
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in (["Screening"], [], [None, " Image ID", "GRADE"], *rows):
            sheet.append(row)
    workbook.save(tmp_path / "t.xlsx")
    assert discover_metadata(tmp_path) == {
        "007.jpg": (2, None, "train"),
        "1.2.840.5.dcm": (0, None, "test"),
        "c.jpg": "no_grade",
    }
    (tmp_path / "t.xlsx").write_text("image,grade")
    with pytest.raises(UserError, match="not a readable workbook"):
        discover(tmp_path)


@pytest.mark.parametrize(
    "table",
    [
        "ID,Left-Fundus,Right-Fundus,Left grade,Right grade\n7,7_left.jpg,7_right.jpg,1,3\n",
        "patient_id,grade OD,grade OS\n007,3,1\n",
        "id,left_grade,right_grade\n7,1,3\n",
        "patient,eye,grade\n7,L,1\n7,R,3\n",
        "image,left_grade,right_grade\n7_left,1,3\n7_right,1,3\n",
    ],
)
def test_each_eye_gets_its_grade(tmp_path, table):
    write_files(tmp_path, "7_left.jpg", "7_right.jpg", **{"t.csv": table})
    expected = {"7_left.jpg": (1, "7", None), "7_right.jpg": (3, "7", None)}
    assert discover_metadata(tmp_path) == expected


def test_patient_and_split_columns_and_unusable_rows(tmp_path):
    table = "image,patient,grade,split\na,P1,1,val\nb,P2,,train\nc,P3,1,test\nc,P3,2,test\n"
    write_files(tmp_path, "a.png", "b.png", "c.png", "masks/a.png", **{"t.csv": table})
    assert discover_metadata(tmp_path) == {
        "a.png": (1, "p1", "validation"),
        "b.png": "no_grade",
        "c.png": "conflicting_labels",
    }


@pytest.mark.parametrize(
    ("table", "column"),
    [
        ("image,grade,level\na,1,2\n", "Level"),
        ("a.jpg,1,2\n", "3"),
        ("Bild,Stufe\na.jpg,2\n", "Stufe"),
    ],
)
def test_grade_column_selects_the_column(tmp_path, table, column):
    write_files(tmp_path, "a.jpg", **{"t.csv": table})
    with pytest.raises(UserError, match="--grade-column"):
        discover(tmp_path)
    assert discover_grades(tmp_path, grade_column=column) == {"a.jpg": 2}


@pytest.mark.parametrize("option", ["grade_column", "patient_column"])
def test_unknown_column_error_names_the_option_value_and_columns(tmp_path, option):
    write_files(tmp_path, "0/a.jpg", **{"t.csv": "image,grade\na,0\n"})
    with pytest.raises(UserError, match=f"--{option.replace('_', '-')} 'nope'.*'image', 'grade'"):
        discover(tmp_path, **{option: "nope"})


def test_number_without_leading_zeros_does_not_take_another_rows_image(tmp_path):
    write_files(tmp_path, "007.jpg", **{"t.csv": "image,grade\n7,1\n007,3\n"})
    assert discover_grades(tmp_path) == {"007.jpg": 3}


def test_unrelated_text_files_are_not_labels(tmp_path):
    files = {"README.txt": 'An "open quote\n2 graders', "0/1.txt": "1 0.5 0.5 0.2 0.2\n"}
    write_files(tmp_path, "0/1.jpg", "4/2.jpg", **files)
    assert discover_grades(tmp_path) == {"0/1.jpg": 0, "4/2.jpg": 4}


def test_table_over_the_limits_is_refused(tmp_path):
    write_files(tmp_path, "a.jpg", **{"t.csv": "image,grade\n" + "a,1\n" * 1_000_000})
    with pytest.raises(UserError, match="over 1,000,000 rows"):
        discover(tmp_path)
    with (tmp_path / "t.csv").open("r+b") as file:
        file.truncate(10**10)
    with pytest.raises(UserError, match="over 100 MB"):
        discover(tmp_path)


def test_workbook_that_decompresses_over_the_limit_is_refused_in_little_memory(tmp_path):
    write_files(tmp_path, "a.jpg")
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED) as workbook:
        workbook.writestr("xl/sharedStrings.xml", bytes(101 * 10**6))
    tracemalloc.start()
    with pytest.raises(UserError, match="over 100 MB"):
        discover(tmp_path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 20 * 10**6
