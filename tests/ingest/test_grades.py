"""Grades from labels and directories, and the cases in which they are ambiguous."""

import pytest
from prepared_data import discover, discover_grades, discover_metadata, write_files

from synthfundus import UserError, prepare
from synthfundus.ingest.directory_source import open_image_source

NAMES = ("No_DR", "Mild", "Moderate", "Severe", "Proliferate_DR")


def write_labels(root, labels, in_table=True):
    """Write an image `x<index>.jpg` for each label, in a table or in a directory of that name."""
    if not in_table:
        write_files(root, *(f"{label}/x{index}.jpg" for index, label in enumerate(labels)))
        return
    table = "image,grade\n" + "".join(f"x{index},{label}\n" for index, label in enumerate(labels))
    write_files(root, *(f"x{index}.jpg" for index in range(len(labels))), **{"t.csv": table})


def list_grades(root, **options):
    records = discover(root, check_scale=True, **options).records
    return [record.grade for record in sorted(records, key=lambda record: record.path.name)]


@pytest.mark.parametrize(
    ("images", "table", "message"),
    [
        (["a.jpg"], "image,grade\na,1\nb,5\n", "Line 3 .* grade '5'; use 0 to 4"),
        (["a.jpg"], "image,grade,Final grade\na,1,1\nb,1,2\n", "'Final grade'.*--grade-column"),
        (["x/a.jpg"], "image,g1,g2\na,1,2\n", r"t\.csv \(columns 'image', 'g1', 'g2'\).*'x'"),
        (["a.jpg"], "image,grade,split\na,1,fold2\n", "split 'fold2'"),
        (["a.jpg"], "image,Mild,Normal,Severe\na,1,0,1\n", "grade 'Mild and Severe'"),
        (["a.jpg"], "image,Mild,Normal,Severe\na,1,0,0\nb,0,?,0\n", "Line 3 .* one-hot"),
        (["x/a.jpg", "y/a.jpg"], "image,grade\na,1\n", "could be"),
        (["a.jpg"], "image,grade\nb,1\n", "No image .* has a grade"),
        (["1/a.jpg", "5/b.jpg"], "", "'5' .* is not a grade.*--grades"),
        (["No_DR/a.jpg", "DR/b.jpg"], "", "'DR' .* is not a grade.*--grades"),
        (["07.jpg", "007.jpg"], "image,grade\n7,1\n", "could be"),
        (["train/0/a.jpg", "val/0/b.jpg", "other/0/c.jpg"], "", "outside the training"),
        ([f"{n}/{eye}.jpg" for n in range(5) for eye in ("OD", "OS")], "", "No image .* has a"),
        ([f"{n}/{n}_left.jpg" for n in range(5)], "", "No image .* has a grade"),
        ([f"patients/{n}/x{n}.jpg" for n in range(5)], "", "No image .* has a grade"),
        ([], "", "contains no images"),
    ],
)
def test_ambiguous_labels_stop_the_run(tmp_path, images, table, message):
    write_files(tmp_path, *images, **{"t.csv": table})
    with pytest.raises(UserError, match=message):
        discover(tmp_path)


@pytest.mark.parametrize("in_table", [False, True])
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("134", "from 1 to 5"),
        ("01", "no and yes"),
        ("0123", "only from 0 to 3"),
        (["None", "Mild", "Severe"], "'None'"),
    ],
)
def test_labels_that_fit_another_scale_stop_the_run(tmp_path, labels, message, in_table):
    write_labels(tmp_path, labels, in_table)
    for open_source in (prepare, open_image_source):
        with pytest.raises(UserError, match=f"{message}.*--grades") as error:
            open_source(tmp_path)
        assert "0,1,2,3,4" not in str(error.value)


@pytest.mark.parametrize("in_table", [False, True])
@pytest.mark.parametrize(
    ("labels", "grades", "expected"),
    [
        (["1", "DR grade_5", "9"], "1,2,3,4,5", [0, 4, None]),
        ("1457", "1,2,3,4+5,6+7", [0, 3, 3, 4]),
        ("1457", [1, 2, 3, [4, 5], (6, 7)], [0, 3, 3, 4]),
        ("0123", "0,1,2,,", [0, 1, 2, None]),
        (["None", "Severe"], "None,Mild,Moderate,Severe,PDR", [0, 3]),
        (["0", "4", "None", "No grade", "not graded"], None, [0, 4, None, None, None]),
        (
            ["1. No DR signs", "2. Mild (or early) NPDR", "5. Very Severe NPDR", "7. Advanced PDR"],
            None,
            [0, 1, 3, 4],
        ),
    ],
)
def test_labels_map_to_grades(tmp_path, labels, grades, expected, in_table):
    write_labels(tmp_path, labels, in_table)
    assert list_grades(tmp_path, grades=grades) == expected


@pytest.mark.parametrize("in_table", [False, True])
def test_icdr_number_missing_from_grades_option_stops_the_run(tmp_path, in_table):
    write_labels(tmp_path, "150", in_table)
    with pytest.raises(UserError, match=r"'0'.*--grades"):
        discover(tmp_path, grades="1,2,3,4,5")


@pytest.mark.parametrize("grades", ["0,1,2,3", "0,1,2,3,3", "0,1+0,2,3,4", ",,,,"])
def test_invalid_grades_option_is_named(tmp_path, grades):
    with pytest.raises(UserError, match="--grades needs 5 entries"):
        prepare(tmp_path, grades=grades)


def test_table_that_contradicts_grade_directories_stops_until_one_is_selected(tmp_path):
    write_labels(tmp_path, "01234", in_table=False)
    write_files(tmp_path, **{"cameras.csv": "file,class\nx0,4\nx1,1\nx2,2\nx3,3\nx4,0\n"})
    with pytest.raises(UserError, match=r"cameras\.csv.*directory '0'.*--grades-from"):
        discover(tmp_path)
    assert list_grades(tmp_path, grades_from="directories") == [0, 1, 2, 3, 4]
    assert list_grades(tmp_path, grades_from="tables") == [4, 1, 2, 3, 0]
    assert list_grades(tmp_path, labels=tmp_path / "cameras.csv") == [4, 1, 2, 3, 0]


def test_numbered_directories_are_folds_if_the_table_has_a_fold_column(tmp_path):
    expected = {f"{n % 5}/x{n}.jpg": n // 5 for n in range(25)}
    table = "image,fold,grade\n" + "".join(f"x{n},{n % 5},{n // 5}\n" for n in range(25))
    write_files(tmp_path, *expected, **{"t.csv": table})
    assert discover_grades(tmp_path) == expected


def test_grades_option_does_not_turn_patient_directories_into_grades(tmp_path):
    write_labels(tmp_path, "0123456789", in_table=False)
    with pytest.raises(UserError, match=r"No image .* has a grade"):
        discover(tmp_path, grades="0,1,2,3,4")


def test_tables_that_contradict_each_other_stop_the_run(tmp_path):
    write_files(tmp_path, "a.jpg", **{"x.csv": "image,grade\na,1\n", "y.csv": "image,dr\na,2\n"})
    with pytest.raises(UserError, match=r"x\.csv.*y\.csv.*--labels"):
        discover(tmp_path)


@pytest.mark.parametrize(
    "template",
    ["{fold}/{name}", "2/{name}", "{name}/{fold}", "v2/{grade}", "1/{grade}", "10{n}/{name}"],
)
def test_fold_version_and_patient_directories_are_not_grades(tmp_path, template):
    expected = {
        template.format(fold=n // 5, grade=n % 5, name=NAMES[n % 5], n=n) + f"/x{n}.jpg": n % 5
        for n in range(25)
    }
    write_files(tmp_path, *expected)
    assert discover_grades(tmp_path) == expected


@pytest.mark.parametrize(
    "directories",
    [
        [f"{(n + 1) % 5}/{name}" for n, name in enumerate(NAMES)],
        [f"{fold}/{grade}" for fold in range(5) for grade in range(5)],
    ],
)
def test_nested_directories_that_disagree_stop_until_a_depth_is_selected(tmp_path, directories):
    write_files(tmp_path, *(f"{directory}/x{n:02}.jpg" for n, directory in enumerate(directories)))
    with pytest.raises(UserError, match=r"--grades-from 1.*--grades-from 2"):
        discover(tmp_path)
    assert list_grades(tmp_path, grades_from=2) == [n % 5 for n in range(len(directories))]


def test_grade_directories_inside_split_directories(tmp_path):
    write_files(tmp_path, "train/Mild/3/a.jpg", "test/No_DR/b.jpg", "train/Mild/a_mask.png")
    expected = {"test/No_DR/b.jpg": (0, None, "test"), "train/Mild/3/a.jpg": (1, "3", "train")}
    assert discover_metadata(tmp_path) == discover_metadata(tmp_path, "train", "test") == expected


def test_directory_names_do_not_silently_replace_a_table(tmp_path, capsys):
    write_files(tmp_path, "eyes/0/a.jpg", **{"t.csv": "image,grade\nimg_a,4\n"})
    with pytest.raises(UserError, match=r"No row .* such as a\.jpg"):
        discover(tmp_path, "eyes", labels=tmp_path / "t.csv")
    assert discover_grades(tmp_path) == {"eyes/0/a.jpg": 0}
    assert "so it is not used" in capsys.readouterr().err
