"""Parsing of label tables: which columns hold images, grades, patients, eyes and splits."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from .filename_rules import (
    normalize_id,
    parse_eye,
    parse_file_name,
    parse_split,
    split_words,
    strip_punctuation,
)
from .grade_scales import ICDR_SCALE, GradeScale
from .image_io import strip_image_suffix
from .table_io import HEADER_SEARCH_ROWS, Lines, read_sheets

# Headers without case, spaces or punctuation, in order of preference.
_IMAGE_HEADERS = (
    *("imagepath", "filepath", "path", "filename", "file", "imagefile", "imagefilename"),
    *("imagename", "image", "images", "img", "imgname", "photo", "fundus", "imageid", "imgid"),
    *("idcode", "name", "id"),
)
_GRADE_HEADERS = (
    *("grade", "drgrade", "retinopathygrade", "adjudicateddrgrade", "level", "drlevel", "drlevels"),
    *("diagnosis", "label", "class", "stage", "drstage", "severity", "drseverity", "dr", "icdr"),
    *("dricdr", "icdrgrade", "finalicdr", "retinopathylevel"),
)
_PATIENT_HEADERS = (
    *(
        person + suffix
        for person in ("patient", "pat", "pt", "subject", "subj", "participant", "person")
        for suffix in ("id", "", "no", "nr", "num", "number", "code", "key", "uid", "identifier")
    ),
    *("pid", "mrn", "medicalrecordnumber", "idpatient", "uhid", "nhsnumber", "nhsno"),
    *("hospitalnumber", "hospitalno", "chartnumber", "chartno", "patientname", "subjectname"),
)
_SPLIT_HEADERS = ("split", "subset", "partition", "set", "usage")
_EYE_HEADERS = ("eye", "side", "laterality", "eyeside")
_ROLES = (_IMAGE_HEADERS, _GRADE_HEADERS, _PATIENT_HEADERS, _SPLIT_HEADERS, _EYE_HEADERS)
# Other headers that may hold a retinopathy grade, such as `final_grade`.
_POSSIBLE_GRADE_HEADER = re.compile(
    r"(?!.*(?:dme|edema|macul|quality|patient)).*(?:grade(?!able|d|r)|icdr|retinopathy)"
)
_BOOLEAN = re.compile(r"(?i)[01](?:[.,]0+)?|true|false|")
_MIN_ONE_HOT_GRADES = 3
_MISSING_IDS = {"", "na", "nan", "null", "none", "unknown", "div0", "ref", "value"}


@dataclass(frozen=True)
class TableOptions:
    """The user's description of label tables.

    Attributes:
        grade_column: The grade column's header, or its number from 1 if there is no header.
        patient_column: The same for the patient column.
        scale: The meaning of labels, which identifies one-hot columns.
        read_grades: Whether to look for a grade column at all.
    """

    grade_column: str | None = None
    patient_column: str | None = None
    scale: GradeScale = ICDR_SCALE
    read_grades: bool = True


class LabelRow(NamedTuple):
    """What one line of a table says about one image, or about one eye of a patient."""

    line_number: int
    image: str
    label: str
    patient: str | None
    eye: str | None
    split: str | None


@dataclass(frozen=True, eq=False)
class LabelTable:
    """One parsed sheet.

    Attributes:
        path: The table's file.
        name: The file's name, and the sheet's name if the workbook has several.
        headers: Every column's header, or its number from 1 if the table has no header.
        rows: The rows, which are absent if no column identifies an image.
        grade_column: A description of the column or columns that hold the grade.
        patient_column: A description of the column that holds the patient.
        error: Why the table is invalid. It matters only if the rows name files of the source.
    """

    path: Path
    name: str
    headers: list[str]
    rows: list[LabelRow]
    grade_column: str | None = None
    patient_column: str | None = None
    error: str | None = None

    @cached_property
    def grade_evidence(self) -> str:
        """The source of its grades, for the summary."""
        return f"{self.grade_column} of {self.name}"

    @cached_property
    def patient_evidence(self) -> str:
        """The source of its patients, for the summary."""
        return f"{self.patient_column} of {self.name}"


def read_label_tables(
    path: Path, options: TableOptions, is_file_name: Callable[[str], bool] = lambda _: False
) -> list[LabelTable]:
    """Parse every sheet of a table file.

    Args:
        path: The file.
        options: The columns that the user selected.
        is_file_name: Whether a cell names an image of the source.

    Raises:
        UserError: The file cannot be read.
    """

    def names_image(cell: str) -> bool:
        return strip_image_suffix(cell) != cell or is_file_name(cell)

    def score_lines(lines: Lines) -> int:
        has_image_cell = any(is_file_name(cell) for _, cells in lines for cell in cells)
        role_counts = (_count_roles(cells, options) for _, cells in lines)
        return 2 * max(role_counts, default=0) + has_image_cell

    sheets = {name: lines for name, lines in read_sheets(path, score_lines).items() if lines}
    return [
        _SheetParser(path, sheet if len(sheets) > 1 else "", lines, options, names_image).parse()
        for sheet, lines in sheets.items()
    ]


def parse_patient_id(text: str) -> str | None:
    """Return a normalized patient id, or None for an empty cell or a placeholder such as `NA`."""
    return None if strip_punctuation(text) in _MISSING_IDS else normalize_id(text)


def _split_eye_header(header: str) -> tuple[str | None, str]:
    """Return the eye that a header such as `left_eye_DR_Level` names, and its other words."""
    words = split_words(header)
    eyes = {parse_eye(word) for word in words} - {None}
    if len(eyes) != 1:
        return None, strip_punctuation(header)
    return eyes.pop(), "".join(word for word in words if word != "eye" and not parse_eye(word))


def _count_roles(cells: list[str], options: TableOptions) -> int:
    """Return the number of different column types that `cells` would name as a header."""
    if any(strip_image_suffix(cell) != cell for cell in cells):
        return 0
    names = [_split_eye_header(cell) for cell in cells]
    keys = {key or ("image" if eye else "") for eye, key in names}
    selected = map(strip_punctuation, filter(None, (options.grade_column, options.patient_column)))
    roles = (*_ROLES, *((key,) for key in selected if not key.isdigit()))
    return sum(not keys.isdisjoint(headers) for headers in roles)


class _SheetParser:
    """Finds the header and the columns of one sheet, then converts its lines to rows."""

    def __init__(
        self,
        path: Path,
        sheet: str,
        lines: Lines,
        options: TableOptions,
        names_image: Callable[[str], bool],
    ) -> None:
        self.path, self.sheet, self.options, self.names_image = path, sheet, options, names_image
        self.location = f"{path}, sheet {sheet!r}," if sheet else str(path)
        self.errors: list[str] = []
        header_index, start = self._find_header(lines[:HEADER_SEARCH_ROWS])
        self.has_header = header_index is not None
        width = max(len(cells) for _, cells in lines[start - self.has_header :])
        numbers = [str(number) for number in range(1, width + 1)]
        header = numbers if header_index is None else lines[header_index][1]
        self.headers = header + [""] * (width - len(header))
        self.keys = [strip_punctuation(header) for header in self.headers]
        self.lines = [
            (number, cells + [""] * (width - len(cells)))
            for number, cells in lines[start:]
            if header_index is None or cells != header
        ]

    def parse(self) -> LabelTable:
        eye_images = self._find_eye_columns(lambda key: key in ("", *_IMAGE_HEADERS))
        if not any(map(self._count_image_cells, eye_images.values())):
            eye_images = {}
        image = None if eye_images else self._find_image_column()
        patient = self._find_patient_column(image)
        used = {image, patient, *eye_images.values()}
        get_label, grade_column, eye_grades = self._find_grade_columns(used)
        eye, split = self._find_column(_EYE_HEADERS), self._find_column(_SPLIT_HEADERS)
        name = f"{self.path.name}, sheet {self.sheet!r}" if self.sheet else self.path.name

        def iter_rows() -> Iterator[LabelRow]:
            for number, cells in self.lines:
                patient_id = None if patient is None else parse_patient_id(cells[patient])
                if eye_images and patient is None:
                    patient_id = f"{self.location} line {number}"
                row_eye = None if eye is None else parse_eye(cells[eye])
                split_text = "" if split is None else cells[split]
                row_split = self._parse_split(number, split_text, is_strict=bool(grade_column))
                sides: Sequence[str | None] = [row_eye] if row_eye else [*eye_images] or [None]
                if eye_grades and sides == [None]:
                    sides = [side for side, column in eye_grades.items() if cells[column]] or sides
                    named_eye = None if image is None else parse_file_name(cells[image]).eye
                    sides = [named_eye] if named_eye and len(sides) > 1 else sides
                for side in sides:
                    column = eye_images.get(side or "", image)
                    file_name = "" if column is None else cells[column].replace("\\", "/")
                    label = cells[eye_grades[side]] if side and eye_grades else get_label(cells)
                    if file_name or (column is None and patient_id and side):
                        yield LabelRow(number, file_name, label, patient_id, side, row_split)

        rows = list(iter_rows())
        patient_column = None if patient is None else f"column {self.headers[patient]!r}"
        patient_column = patient_column or ("left and right columns" if eye_images else None)
        error = next(iter(self.errors), None)
        return LabelTable(self.path, name, self.headers, rows, grade_column, patient_column, error)

    def _find_header(self, lines: Lines) -> tuple[int | None, int]:
        """Return the header's index, or None, and the index of the first data line."""
        has_image = (
            index for index, (_, row) in enumerate(lines) if any(map(self.names_image, row))
        )
        first_data = next(has_image, len(lines))
        candidates = [(_count_roles(cells, self.options), i) for i, (_, cells) in enumerate(lines)]
        # A header such as `filename,0,1,2,3,4` may itself match the names of numbered files.
        role_count, index = max(candidates[: first_data + 1])
        if role_count and (index < first_data or strip_punctuation(lines[index][1][0]).isalpha()):
            return index, index + 1
        if first_data == len(lines):
            return 0, 1
        previous = lines[first_data - 1][1] if first_data else []
        if sum(map(bool, previous)) > 1 and not any(cell[:1].isdigit() for cell in previous):
            return first_data - 1, first_data
        return None, 0

    def _find_column(self, headers: tuple[str, ...]) -> int | None:
        return next((self.keys.index(key) for key in headers if key in self.keys), None)

    def _find_selected_column(self, selection: str) -> int | None:
        key = strip_punctuation(selection)
        return (
            self.headers.index(selection)
            if selection in self.headers
            else self._find_column((key,))
        )

    def _find_eye_columns(self, is_role: Callable[[str], object]) -> dict[str, int]:
        """Return the columns for the left and the right eye, if exactly one of each has a role."""
        names = enumerate(map(_split_eye_header, self.headers))
        columns = [(eye, index) for index, (eye, key) in names if eye and is_role(key)]
        return dict(columns) if sorted(eye for eye, _ in columns) == ["left", "right"] else {}

    def _count_image_cells(self, column: int) -> int:
        return sum(self.names_image(cells[column]) for _, cells in self.lines)

    def _find_image_column(self) -> int | None:
        """Return the preferred image header that names files, else a column of file names."""
        named = [self.keys.index(key) for key in _IMAGE_HEADERS if key in self.keys]
        counts = {column: self._count_image_cells(column) for column in named}
        if not any(counts.values()):
            for column in (column for column, key in enumerate(self.keys) if column not in named):
                values = {cells[column] for _, cells in self.lines}
                # Without a header, small integers in any text file could match numbered images.
                is_key = len(self.keys) <= 2 and column == 0 and len(values) == len(self.lines)
                if is_key or any(strip_image_suffix(value) != value for value in values):
                    counts[column] = self._count_image_cells(column)
        best_count = max(counts.values(), default=0)
        columns = (column for column, count in counts.items() if 2 * count >= best_count)
        return next(columns, None) if best_count or named else None

    def _find_patient_column(self, image: int | None) -> int | None:
        if self.options.patient_column:
            return self._find_selected_column(self.options.patient_column)
        if (column := self._find_column(_PATIENT_HEADERS)) is not None:
            return column
        column = self._find_column(("caseid", "case", "studyid", "id"))
        if column is None or column == image:
            return None
        # These headers may also number the rows. Ids that repeat, or span both eyes, are patients.
        ids = [cells[column] for _, cells in self.lines if cells[column]]
        return column if image is None or len(set(ids)) < len(ids) else None

    def _find_grade_columns(
        self, used: set[int | None]
    ) -> tuple[Callable[[list[str]], str], str | None, dict[str, int]]:
        """Return a line's label getter, the columns' description and any per-eye columns."""
        if not self.options.read_grades:
            return lambda _: "", None, {}
        selection = self.options.grade_column
        selected_eye, selected_key = _split_eye_header(selection or "")
        if selection:
            eye_grades = self._find_eye_columns(lambda key: selected_eye and key == selected_key)
        else:
            eye_grades = self._find_eye_columns(
                lambda key: key in _GRADE_HEADERS or _POSSIBLE_GRADE_HEADER.match(key)
            )
        if eye_grades:
            names = " and ".join(repr(self.headers[column]) for column in eye_grades.values())
            return lambda _: "", f"columns {names}", eye_grades
        if not selection and (one_hot := self._find_one_hot_columns()):

            def get_label(cells: list[str]) -> str:
                return " and ".join(self.headers[i] for i in one_hot if _is_true(cells[i]))

            return get_label, "one-hot columns", {}
        column = self._find_selected_column(selection) if selection else self._infer_grade(used)
        if column is None:
            return lambda _: "", None, {}
        return lambda cells: cells[column], f"column {self.headers[column]!r}", {}

    def _find_one_hot_columns(self) -> list[int]:
        grades = [self.options.scale.get_grade(header) for header in self.headers]
        columns = [
            column
            for column, header in enumerate(self.headers)
            if (grades[column] is not None or self.keys[column] == "none")
            and any(_BOOLEAN.fullmatch(cells[column]) for _, cells in self.lines)
        ]
        grade_count = len({grades[column] for column in columns})
        min_count = min(_MIN_ONE_HOT_GRADES, len(self.options.scale.classes))
        if not self.has_header or grade_count < min_count:
            return []
        self.errors += (
            f"Line {number} of {self.location} has {cells[column]!r} in the one-hot column "
            f"{self.headers[column]!r}; use 0 or 1, or pass `prepare --grade-column`."
            for number, cells in self.lines
            for column in columns
            if not _BOOLEAN.fullmatch(cells[column])
        )
        return columns

    def _infer_grade(self, used: set[int | None]) -> int | None:
        """Return the grade column, and record an error if another could be the grade as well."""
        unused = [column for column in range(len(self.keys)) if column not in used]
        if not self.has_header:
            filled = [column for column in unused if any(cells[column] for _, cells in self.lines)]
            return filled[0] if len(filled) == 1 else None
        columns = [column for column in unused if self.keys[column] in _GRADE_HEADERS]
        if not columns:
            return None
        get_grade = self.options.scale.get_grade
        columns += [
            column
            for column in unused
            if column not in columns
            and _POSSIBLE_GRADE_HEADER.match(self.keys[column])
            and any(
                get_grade(cells[column]) not in (None, get_grade(cells[columns[0]]))
                for _, cells in self.lines
            )
        ]
        if len(columns) > 1:
            names = " and ".join(repr(self.headers[column]) for column in columns)
            self.errors.append(
                f"{self.location} has the grade columns {names}; select one with "
                "`prepare --grade-column`."
            )
        return columns[0]

    def _parse_split(self, line_number: int, text: str, is_strict: bool) -> str | None:
        # Kaggle divides its test set into a public and a private part.
        split = "test" if text.lower() in ("public", "private") else parse_split(text)
        if text and split is None and is_strict and not self.errors:
            self.errors.append(
                f"Line {line_number} of {self.location} has the split {text!r}; "
                "use train, val or test."
            )
        return split or parse_split(self.sheet)


def _is_true(cell: str) -> bool:
    return cell[:1].lower() in ("1", "t")
