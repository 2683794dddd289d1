"""Filtering by EyeQ's quality ratings (Fu et al., 2019): 0 is Good, 1 Usable and 2 Reject."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ..runtime.errors import UserError
from ..runtime.logging import log_info
from .grade_scales import ICDR_SCALE, GradeScale
from .label_tables import TableOptions, read_label_tables
from .records import SourceRecord

_REASONS_BY_RATING = {0: None, 1: "eyeq_usable", 2: "eyeq_reject", None: "eyeq_unrated"}
_MIN_GRADE_AGREEMENT = 0.9


def apply_eyeq_ratings(
    records: list[SourceRecord], tables: Sequence[Path], sources: Sequence[Path], scale: GradeScale
) -> list[SourceRecord]:
    """Reject all but the Good photographs of every data set that the EyeQ `tables` describe.

    Raises:
        UserError: A table is not an EyeQ table, or none describes any of the `records`.
    """
    if not tables:
        return records
    ratings: dict[str, int | None] = {}
    grades: dict[str, int | None] = {}
    for table in tables:
        ratings |= _read_ratings(table)
        grades |= _read_column(table, "DR_grade")
    if not scale.classes.is_icdr:  # Only `--grades` relates another scale to EyeQ's ICDR grades.
        grades = {name: scale.get_grade(str(x)) for name, x in grades.items() if scale.labels}
    names_by_dataset: dict[Path, dict[SourceRecord, str]] = defaultdict(dict)
    for record in (record for record in records if not record.rejection_reason):
        source = next(source for source in sources if record.path.is_relative_to(source))
        names_by_dataset[max(source, record.origin)][record] = record.path.stem.casefold()
    reasons: dict[SourceRecord, str | None] = {}
    for directory, names in names_by_dataset.items():
        pairs = [(record.grade, grades.get(name)) for record, name in names.items()]
        agreements = [actual == listed for actual, listed in pairs if None not in (actual, listed)]
        # Other data sets, such as ODIR, name their files as EyePACS does, but their grades differ.
        is_consistent = sum(agreements) >= _MIN_GRADE_AGREEMENT * len(agreements)
        if is_consistent and ratings.keys() & names.values():
            log_info(f"Keeping only the photographs of {directory} that EyeQ rates Good")
            reasons |= {r: _REASONS_BY_RATING[ratings.get(name)] for r, name in names.items()}
    if not reasons:
        raise UserError(f"{tables[0]} rates none of these photographs; check --eyeq.")
    return [replace(r, rejection_reason=reasons.get(r, r.rejection_reason)) for r in records]


def _read_ratings(table: Path) -> dict[str, int | None]:
    if not table.is_file():
        raise UserError(f"There is no quality table at {table}; check --eyeq.")
    ratings = _read_column(table, "quality")
    if not any(rating is not None for rating in ratings.values()) or not (
        set(ratings.values()) <= _REASONS_BY_RATING.keys()
    ):
        raise UserError(
            f"{table} is not an EyeQ table; it needs an 'image' column and a 'quality' of 0 to 2."
        )
    return ratings


def _read_column(path: Path, column: str) -> dict[str, int | None]:
    """Return the integer in `column` for each file stem."""
    tables = read_label_tables(path, TableOptions(grade_column=column))
    rows = (row for table in tables for row in table.rows)
    return {PurePosixPath(r.image.casefold()).stem: ICDR_SCALE.get_grade(r.label) for r in rows}
