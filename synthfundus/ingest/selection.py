"""Selection of one copy of each photograph, and assignment of patients to splits."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..datasets.splits import DEFAULT_SPLIT_FRACTIONS, split_groups
from ..runtime.grades import UNGRADED
from ..storage.shards import SPLITS
from .deduplication import IndexPair, Match, find_clusters
from .records import Rejection, SourceRecord


class Assignment(NamedTuple):
    """The split, group and labels of a photograph that is kept.

    Attributes:
        split: Its split.
        group: An id that the photographs of one patient share.
        label: Its grade, or that of a duplicate, or `UNGRADED`.
        lesion_index: The index of the record that supplies its lesion mask.
    """

    split: str
    group: int
    label: int
    lesion_index: int | None


def select_records(
    records: Sequence[SourceRecord], matches: Mapping[IndexPair, Match]
) -> list[Assignment | Rejection]:
    """Decide for each of `records` whether it is kept, and in which split.

    Photographs that are linked by a patient id, a name or a match form a group. A group follows its
    most held-out official split, so nothing related to a test photograph is trained on.

    Args:
        records: Photographs that passed their checks, with only their valid masks.
        matches: The result of `find_matches`.
    """
    rejections: dict[int, Rejection] = {}
    kept: dict[int, tuple[int, str | None, int | None]] = {}
    duplicates = [pair for pair, match in matches.items() if match is not Match.SAME_EYE]
    for copies in find_clusters(len(records), duplicates):
        index = _select_copy(records, copies)
        rejections.update(_reject_copies(records, copies, index))
        if index is not None:
            grades = {grade for i in copies if (grade := records[i].grade) is not None}
            # A mirrored copy's mask does not fit the kept photograph.
            aligned = (
                i for i in copies if matches.get((min(i, index), max(i, index))) is Match.DUPLICATE
            )
            kept[index] = (
                grades.pop() if len(grades) == 1 else UNGRADED,
                _select_strictest_split(records, copies),
                next((i for i in (index, *aligned) if records[i].lesion_annotation), None),
            )

    groups = find_clusters(len(records), [*matches, *_link_by_metadata(records)])
    splits: dict[int, str] = {}
    unassigned: dict[Path, dict[int, list[int]]] = defaultdict(dict)
    for group, members in enumerate(groups):
        if split := _select_strictest_split(records, members):
            splits[group] = split
        elif labels := [kept[index][0] for index in members if index in kept]:
            unassigned[records[members[0]].origin][group] = labels
    for labels_by_group in unassigned.values():
        splits.update(split_groups(labels_by_group, DEFAULT_SPLIT_FRACTIONS))

    results: dict[int, Assignment | Rejection] = dict(rejections)
    for group, members in enumerate(groups):
        for index in (index for index in members if index in kept):
            label, official_split, lesion_index = kept[index]
            if official_split in (None, splits[group]):
                results[index] = Assignment(splits[group], group, label, lesion_index)
            else:
                detail = f"this patient is also in {splits[group]}"
                results[index] = Rejection("straddles_splits", detail)
    return [results[index] for index in range(len(records))]


def _rank_split(split: str | None) -> int:
    return -1 if split is None else SPLITS.index(split)


def _select_strictest_split(records: Sequence[SourceRecord], indices: list[int]) -> str | None:
    """Return the split of highest precedence among `indices`: test, validation, then train."""
    return max((records[index].split for index in indices), key=_rank_split)


def _select_copy(records: Sequence[SourceRecord], copies: list[int]) -> int | None:
    """Return the copy to keep. If grades conflict, only an ungraded copy with a mask qualifies."""
    if len({records[index].grade for index in copies} - {None}) > 1:
        copies = [i for i in copies if records[i].grade is None and records[i].mask_paths]

    def rank_copy(index: int) -> tuple[bool, bool, int]:
        record = records[index]
        has_masks = bool(record.vessel_annotation), bool(record.lesion_annotation)
        return *has_masks, _rank_split(record.split)

    return max(copies, key=rank_copy, default=None)


def _reject_copies(
    records: Sequence[SourceRecord], copies: list[int], kept_index: int | None
) -> Iterator[tuple[int, Rejection]]:
    by_grade = {records[i].grade: records[i] for i in copies if records[i].grade is not None}
    for index in (index for index in copies if index != kept_index):
        grade = records[index].grade
        if kept_index is not None and len(by_grade) <= 1:
            yield index, Rejection("duplicate", f"same as {records[kept_index].path}")
        else:
            other = next(record for record in by_grade.values() if record.grade != grade)
            detail = f"grade {grade}, but {other.grade} as {other.path}"
            yield index, Rejection("conflicting_duplicate", detail)


def _link_by_metadata(records: Sequence[SourceRecord]) -> Iterator[IndexPair]:
    first_indices: dict[tuple[Path, str, str], int] = {}
    for index, record in enumerate(records):
        for kind, value in (("patient", record.patient), ("original", record.original_name)):
            if value is not None:
                yield first_indices.setdefault((record.origin, kind, value), index), index
