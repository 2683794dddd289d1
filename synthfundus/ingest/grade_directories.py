"""Grades from directory names, distinguished from patient, fold and version directories."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..runtime.errors import UserError
from ..runtime.grades import ICDR
from .filename_rules import get_directory_names, normalize_id, parse_file_name
from .grade_scales import GradeScale, is_ungraded_marker, parse_number

# A scale may add classes such as "ungradable". More numbers outside it than this are ids.
_MAX_EXTRA_CLASS_COUNT = 2
_NON_GRADE_PARENT = re.compile(r"(?i)(?:patient|subject|case|fold|version|visit)s?|cv|kfold")


class DirectoryGrade(NamedTuple):
    """A photograph's grade directory.

    Attributes:
        name: The directory's name.
        grade: The grade that it means.
        depth: Its depth below the root, from 0.
        is_certain: Whether its depth has named grades or a complete scale of numbers.
    """

    name: str
    grade: int
    depth: int
    is_certain: bool


class GradeDirectories:
    """The directories between `root` and `images`, classified by their depth.

    Args:
        root: The data set's directory.
        images: Its photographs.
        scale: The meaning of directory names.
        patients: The patient ids that tables and file names give.
        selected_depth: The depth that the user selected, from 0.
    """

    def __init__(
        self,
        root: Path,
        images: Sequence[Path],
        scale: GradeScale,
        patients: Mapping[Path, str],
        selected_depth: int | None = None,
    ) -> None:
        self.root, self.scale, self.selected_depth = root, scale, selected_depth
        self._names_by_depth: dict[int, set[str]] = defaultdict(set)
        self._chains: set[tuple[str, ...]] = set()
        non_patient_depths = set()
        for image in images:
            self._chains.add(chain := get_directory_names(root, image))
            name = parse_file_name(image.name)
            is_anonymous = name.eye is not None and not name.tokens
            for depth, directory in enumerate(chain):
                self._names_by_depth[depth].add(directory)
                names_patient = is_anonymous and depth == len(chain) - 1
                if not names_patient and normalize_id(directory) != patients.get(image):
                    non_patient_depths.add(depth)
        self._id_depths = {
            depth
            for depth, names in self._names_by_depth.items()
            if (len(names) > 1 and depth not in non_patient_depths)
            or sum(map(self._is_extra_number, names)) > _MAX_EXTRA_CLASS_COUNT
        }
        self._complete_depths = set(filter(self._is_complete_scale, self._names_by_depth))

    def find_grades(self, images: Sequence[Path], only_certain: bool) -> dict[Path, DirectoryGrade]:
        """Return the grade directory of each of `images` that has one.

        Args:
            images: Photographs below the root.
            only_certain: Whether to ignore numbers that do not form a complete scale.

        Raises:
            UserError: Two directories above one image disagree, and either could be the grade.
        """
        candidates = {chain: self._list_candidates(chain, only_certain) for chain in self._chains}
        # A numbered directory is a fold or a version if it contains several named grades.
        inner_grades = defaultdict(set)
        for chain, (outer, *inner) in ((c, found) for c, found in candidates.items() if found):
            for candidate in inner:
                if outer.name.isdigit() and parse_number(candidate.name) is None:
                    inner_grades[outer.depth, chain[: outer.depth + 1]].add(candidate.grade)
        fold_depths = {depth for (depth, _), grades in inner_grades.items() if len(grades) > 1}
        selected = {
            chain: self._select_candidate(chain, candidates[chain], fold_depths)
            for chain in sorted(candidates)
        }
        grades = ((image, selected[get_directory_names(self.root, image)]) for image in images)
        return {image: grade for image, grade in grades if grade}

    def check_ungraded(self, grades: Mapping[Path, DirectoryGrade], images: Sequence[Path]) -> None:
        """Check that none of `images` outside the grade directories suggests another scale.

        Raises:
            UserError: There is a directory such as `5` beside `1` to `4`, or `DR` beside `No_DR`.
        """
        graded = {(get_directory_names(self.root, i), found.depth) for i, found in grades.items()}
        parents = {chain[:depth] for chain, depth in graded}
        is_complete = len({found.grade for found in grades.values()}) == len(self.scale.classes)
        has_grade_zero = any(found.grade == 0 for found in grades.values())
        chains = {get_directory_names(self.root, i) for i in images if i not in grades}
        for chain in sorted(chains) if grades else ():
            for depth, name in enumerate(chain):
                is_sibling = chain[:depth] in parents
                if self.scale.labels or not self.scale.classes.is_icdr:
                    is_valid = not is_sibling or self.scale.is_valid(name)
                elif name.lower() == "none":
                    is_valid = has_grade_zero or not is_sibling
                else:
                    may_be_class = is_sibling and not is_complete and not is_ungraded_marker(name)
                    is_valid = parse_number(name) is None and not may_be_class
                if not is_valid:
                    raise UserError(
                        f"The directory {name!r} in {self.root} is not a grade; pass a table as "
                        f"`prepare --labels`, or {self.scale.remedy}."
                    )

    def _is_extra_number(self, name: str) -> bool:
        return (
            name.isdecimal() and int(name) not in ICDR.grades and self.scale.get_grade(name) is None
        )

    def _is_complete_scale(self, depth: int) -> bool:
        numbers = [name for name in self._names_by_depth[depth] if name.isdigit()]
        grades = [self.scale.get_grade(name) for name in numbers]
        return set(grades) == set(self.scale.classes.grades)

    def _list_candidates(self, chain: tuple[str, ...], only_certain: bool) -> list[DirectoryGrade]:
        candidates = []
        for depth, (parent, name) in enumerate(zip((self.root.name, *chain), chain, strict=False)):
            if (grade := self.scale.get_grade(name)) is None:
                continue
            is_certain = not name.isdigit() or depth in self._complete_depths
            is_id = name.isdigit() and (
                depth in self._id_depths
                or _NON_GRADE_PARENT.fullmatch(parent)
                or (name.startswith("00") and len(name) > 2)
            )
            is_usable = not is_id and (is_certain or not only_certain)
            if is_usable if self.selected_depth is None else depth == self.selected_depth:
                candidates.append(DirectoryGrade(name, grade, depth, is_certain))
        return candidates

    def _select_candidate(
        self, chain: tuple[str, ...], candidates: list[DirectoryGrade], fold_depths: Collection[int]
    ) -> DirectoryGrade | None:
        candidates = [c for c in candidates if not (c.name.isdigit() and c.depth in fold_depths)]
        if not candidates:
            return None
        selected = candidates[0]
        for inner in candidates[1:]:
            is_numbered = selected.name.isdigit(), inner.name.isdigit()
            if is_numbered == (True, True) and inner.is_certain != selected.is_certain:
                selected = inner if inner.is_certain else selected
                continue
            if is_numbered == (False, True):
                continue  # Numbers inside a named grade's directory are patients or visits.
            if inner.grade == selected.grade:
                selected = inner
                continue
            raise UserError(
                f"In {self.root.joinpath(*chain)}, the directory {selected.name!r} means grade "
                f"{selected.grade} but {inner.name!r} means grade {inner.grade}; select one with "
                f"`prepare --grades-from {selected.depth + 1}` or "
                f"`--grades-from {inner.depth + 1}`."
            )
        return selected
