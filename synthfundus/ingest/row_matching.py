"""Lookup of the files that a table's rows name, in constant time per row."""

import filecmp
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from ..runtime.errors import UserError
from .filename_rules import (
    get_directory_split,
    normalize_id,
    normalize_name,
    parse_file_name,
    parse_split,
)
from .image_io import strip_image_suffix
from .label_tables import LabelRow, LabelTable
from .mask_pairing import count_mask_words

# Above this many files with one name, they are indexed by directory instead of being compared.
_MAX_SCANNED_CANDIDATES = 8


class ImageIndex:
    """The images below `root`, indexed by name."""

    def __init__(self, root: Path, images: Sequence[Path]) -> None:
        self.root, self.images = root, images
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._stems_by_number: dict[str, list[str]] = defaultdict(list)
        self._by_stem_and_directory: dict[str, dict[str, list[Path]]] = {}
        for image in images:
            self._by_stem[_get_stem(image.name)].append(image)
        for stem in filter(str.isdigit, self._by_stem):
            self._stems_by_number[normalize_id(stem)].append(stem)

    def has_name(self, name: str) -> bool:
        """Return whether some image has the file name that the path `name` ends with."""
        stem = _get_stem(name.replace("\\", "/"))
        return stem in self._by_stem or normalize_id(stem) in self._stems_by_number

    def match_rows(self, table: LabelTable) -> list[list[Path]]:
        """Return the images that each row of `table` describes.

        Raises:
            UserError: A row with a label fits two different files equally well.
        """
        table_split = parse_split(table.path.stem)
        listed_stems = {_get_stem(row.image) for row in table.rows}
        return [self._match_row(table, row, table_split, listed_stems) for row in table.rows]

    def _match_row(
        self, table: LabelTable, row: LabelRow, table_split: str | None, listed_stems: set[str]
    ) -> list[Path]:
        *directories, name = normalize_name(row.image).split("/")
        stems = [_get_stem(name)]
        if stems[0] not in self._by_stem:  # Spreadsheets turn the id 007 into 7 or 7.0.
            stems = self._stems_by_number.get(normalize_id(stems[0]), [])
            stems = [stem for stem in stems if stem not in listed_stems]
        if not stems and row.eye:
            patient = "_".join(parse_file_name(row.image or row.patient or "").tokens)
            return self._by_patient_and_eye.get((patient, row.eye), [])
        hints = [*directories, row.patient] if row.patient else directories
        candidates = [image for stem in stems for image in self._find_candidates(stem, hints)]
        # Training and test directories may reuse file names, and a table describes only its own.
        if table_split and table_split in self._directory_splits and not row.split:
            allowed = table_split, None
            candidates = [i for i in candidates if get_directory_split(self.root, i) in allowed]
        if len(candidates) <= 1:
            return candidates

        def score_candidate(image: Path) -> tuple[int, ...]:
            names = [normalize_id(part) for part in image.parts[:-1]]
            split = get_directory_split(self.root, image)
            aligned = zip(reversed(names), reversed(directories), strict=False)
            return (
                sum(actual == normalize_id(expected) for actual, expected in aligned),
                sum(normalize_id(hint) in names for hint in hints),
                split is not None and split == (row.split or table_split),
                -count_mask_words(image.relative_to(self.root)),
                normalize_name(image.name) == name,
                split is not None,
            )

        scores = list(map(score_candidate, candidates))
        best_score = max(scores)
        best, *alternatives = sorted(
            (
                i
                for i, score in zip(candidates, scores, strict=True)
                if score[:-1] == best_score[:-1]
            ),
            key=score_candidate,
            reverse=True,
        )
        # Identical files, such as those in Kaggle's `sample/`, leave no doubt about the label.
        if conflict := next(
            (i for i in alternatives if not filecmp.cmp(best, i, shallow=False)), None
        ):
            if not table.grade_column:
                return []
            raise UserError(
                f"{row.image!r} in {table.path} could be {best} or {conflict}; "
                "write its directory and extension in the table."
            )
        return [best]

    def _find_candidates(self, stem: str, directory_hints: list[str]) -> list[Path]:
        """Return the files named `stem`, or if many, those in the smallest hinted directory."""
        images = self._by_stem[stem]
        if len(images) <= _MAX_SCANNED_CANDIDATES:
            return images
        if stem not in self._by_stem_and_directory:
            self._by_stem_and_directory[stem] = defaultdict(list)
            for image in images:
                for name in set(map(normalize_id, image.parts[:-1])):
                    self._by_stem_and_directory[stem][name].append(image)
        groups = (self._by_stem_and_directory[stem].get(normalize_id(h)) for h in directory_hints)
        # Without a matching directory, a few of the files suffice to report the ambiguity.
        fallback = [] if directory_hints else images[:_MAX_SCANNED_CANDIDATES]
        return min(filter(None, groups), key=len, default=fallback)

    @cached_property
    def _directory_splits(self) -> set[str | None]:
        return {get_directory_split(self.root, image) for image in self.images}

    @cached_property
    def _by_patient_and_eye(self) -> dict[tuple[str, str], list[Path]]:
        images = defaultdict(list)
        for image in self.images:
            name = parse_file_name(image.name)
            if name.eye and not count_mask_words(image.relative_to(self.root)):
                prefix = (
                    name.tokens[: name.prefix_length] or parse_file_name(image.parent.name).tokens
                )
                images["_".join(prefix), name.eye].append(image)
        return images


def _get_stem(name: str) -> str:
    return normalize_name(strip_image_suffix(name.rpartition("/")[2]))
