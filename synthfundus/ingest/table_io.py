"""Reading of the cells of delimited text, JSON Lines, Parquet and Excel files."""

import csv
import io
import json
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from charset_normalizer import from_bytes

from ..runtime.errors import UserError

TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".parquet", ".xls", ".xlsx", ".xlsm"}
MAX_TABLE_BYTES, MAX_TABLE_ROWS = 100_000_000, 1_000_000
# The number of leading rows in which a header is sought.
HEADER_SEARCH_ROWS = 20

_DELIMITERS = ",;\t|"
# What Excel writes for "CSV UTF-8", "Unicode Text" and "CSV".
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_MAX_SHEET_COLUMNS = 256
_SCIENTIFIC_NUMBER = re.compile(r"\d(?:[.,]\d+)?[eE]\+\d\d")
# `2.000` is left as it is, because it may be 2 with three decimals.
_GROUPED_INTEGER = re.compile(r"(?!\d[.,]000$)[1-9]\d{0,2}([., '])\d{3}(?:\1\d{3})*")

# The non-empty rows of a sheet, each with its line number.
Lines = list[tuple[int, list[str]]]


def read_sheets(path: Path, score_lines: Callable[[Lines], int]) -> dict[str, Lines]:
    """Read a table file as text cells.

    Args:
        path: The file.
        score_lines: Rates a text file's leading rows. The best-rated delimiter is used.

    Returns:
        The rows of each sheet by its name, which is empty for a text file.

    Raises:
        UserError: The file is malformed or exceeds a limit.
    """
    _check_byte_count(path, path.stat().st_size)
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return {"": _read_parquet(path)}
    if suffix in (".xls", ".xlsx", ".xlsm"):
        try:
            return _read_xls(path) if suffix == ".xls" else _read_xlsx(path)
        except UserError:
            raise
        except Exception:  # A corrupt workbook raises zip, XML, struct and key errors.
            raise UserError(
                f"{path} is not a readable workbook; save it again as xlsx without a password, "
                "or move it out of the source."
            ) from None
    decoded = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=float("inf")).best()
    if decoded is None:
        raise UserError(f"{path} is not UTF-8, UTF-16 or Windows-1252; save it as 'CSV UTF-8'.")
    text = str(decoded)
    _check_row_count(path, text.count("\n"))
    if suffix in (".jsonl", ".ndjson"):
        return {"": _parse_json_lines(path, text)}
    samples = {
        delimiter: list(islice(_split_lines(path, text, delimiter), HEADER_SEARCH_ROWS))
        for delimiter in _DELIMITERS
    }
    present = [key for key, lines in samples.items() if any(len(row) > 1 for _, row in lines)]
    # Headers and file names contain spaces, so a space is the delimiter only if nothing else is.
    if not present:
        samples[" "] = list(islice(_split_lines(path, text, " "), HEADER_SEARCH_ROWS))
    delimiter = max(present or ", ", key=lambda delimiter: score_lines(samples[delimiter]))
    return {"": list(_split_lines(path, text, delimiter))}


def _split_lines(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        yield from _format_rows((reader.line_num, row) for row in reader)
    except csv.Error:
        raise UserError(
            f"{path} is malformed at line {reader.line_num}; check its quotes."
        ) from None


def _parse_json_lines(path: Path, text: str) -> Lines:
    objects = {}
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            objects[number] = {**json.loads(line.strip() or "{}")}
        except (ValueError, TypeError):
            raise UserError(f"Line {number} of {path} is not a JSON object; correct it.") from None
    keys = list(dict.fromkeys(key for fields in objects.values() for key in fields))
    rows = ((number, [fields.get(key) for key in keys]) for number, fields in objects.items())
    return list(_format_rows([(0, keys), *rows]))


def _read_parquet(path: Path) -> Lines:
    try:
        table = pq.read_table(path)
    except pa.ArrowException:
        raise UserError(
            f"{path} is not a readable Parquet file; move it out of the source."
        ) from None
    _check_row_count(path, len(table))
    rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
    return _read_cells(path, [table.column_names, *rows])


def _read_xls(path: Path) -> dict[str, Lines]:
    import xlrd  # Imported late, because few sources have a workbook.

    with xlrd.open_workbook(path, logfile=io.StringIO()) as workbook:
        return {
            sheet.name: _read_cells(path, map(sheet.row_values, range(sheet.nrows)))
            for sheet in workbook.sheets()
        }


def _read_xlsx(path: Path) -> dict[str, Lines]:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        _check_byte_count(path, sum(member.file_size for member in archive.infolist()))
    sheets = {}
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
        for sheet in workbook.worksheets:
            # Some programs record a wrong extent, which would drop rows.
            sheet.reset_dimensions()
            sheets[sheet.title] = _read_cells(path, sheet.values)
    return sheets


def _read_cells(path: Path, rows: Iterable[Sequence[object]]) -> Lines:
    lines = []
    for line in _format_rows(enumerate((row[:_MAX_SHEET_COLUMNS] for row in rows), 1)):
        _check_row_count(path, line[0])
        lines.append(line)
    return lines


def _format_rows(rows: Iterable[tuple[int, Sequence[object]]]) -> Iterator[tuple[int, list[str]]]:
    for number, row in rows:
        cells = ["" if value is None else _format_cell(str(value).strip()) for value in row]
        if any(cells):
            yield number, cells


def _format_cell(text: str) -> str:
    """Undo a spreadsheet's formatting of an integer, as in `1.006E+03` or `1,006`."""
    text = unicodedata.normalize("NFKC", text)
    if (
        _SCIENTIFIC_NUMBER.fullmatch(text)
        and (number := float(text.replace(",", "."))).is_integer()
    ):
        return str(int(number))
    return re.sub(r"\D", "", text) if _GROUPED_INTEGER.fullmatch(text) else text


def _check_byte_count(path: Path, byte_count: int) -> None:
    if byte_count > MAX_TABLE_BYTES:
        raise UserError(
            f"{path} holds over {MAX_TABLE_BYTES // 10**6} MB, the limit for a table; move it out "
            "of the source, or pass a smaller one as `prepare --labels`."
        )


def _check_row_count(path: Path, row_count: int) -> None:
    if row_count > MAX_TABLE_ROWS:
        raise UserError(
            f"{path} has over {MAX_TABLE_ROWS:,} rows, the limit for a table; move it out of the "
            "source, or pass a shorter one as `prepare --labels`."
        )
