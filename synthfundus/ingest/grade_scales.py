"""Conversion of labels to grades, and detection of labels on another scale."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from ..runtime.errors import UserError
from ..runtime.grades import ICDR, LabelScale, parse_grade
from .filename_rules import strip_punctuation

# Placeholders only: literal numbers would be copied onto a scale that they do not describe.
GRADES_REMEDY = (
    "list the label of each ICDR grade as `prepare --grades NONE,MILD,MODERATE,SEVERE,"
    "PROLIFERATIVE`, joining several labels with + and leaving a grade without labels empty, or "
    "declare another scale with `prepare --classes`"
)

GradeLabels = str | Sequence[str | int | Sequence[str | int]]

_FILLER = r"(?:grade|stage|level|class|dr|icdr|npdr|retinopathy)"
_NUMBER = re.compile(rf"(?i)(?:{_FILLER}[_\- ]*)*(\d+)(?:[.,]0+)?(?:[_\- ]*{_FILLER})*")
_UNGRADED = re.compile(
    r"|na|nan|nil|null|none|unknown|missing|pending|u|ug|x|nodr(?:grade|level|stage|class)"
    r"|(?:no|not|non|un)(?:grade?able|graded?|label(?:l?ed)?|level|stage|class|classified"
    r"|assessable|assessed|available|readable|image|data|result)"
)
# A list number before a class name, and qualifiers that do not change the ICDR grade.
_ENUMERATOR = re.compile(r"^\d+[\W_]+(?=[^\W\d_])")
_QUALIFIERS = re.compile(r"(?i)\(or early\)|signs?|very(?=.?severe)|advanced(?=.?p)")


def parse_classes(classes: str | Sequence[str] | None) -> LabelScale:
    """Build the label scale that `--classes` names, or ICDR for None.

    Raises:
        UserError: There are too few or too many names, or one is malformed or repeated.
    """
    if classes is None:
        return ICDR
    try:
        return LabelScale(
            map(str.strip, classes.split(",")) if isinstance(classes, str) else classes
        )
    except ValueError as error:
        raise UserError(f"--classes {error}, got {classes!r}.") from None


def parse_number(label: str) -> int | None:
    """Return the number of a label that says nothing else, such as `2`, `2.0` or `grade_2`."""
    return int(match[1]) if (match := _NUMBER.fullmatch(label.strip())) else None


def is_ungraded_marker(label: str) -> bool:
    """Return whether `label` is empty or is text such as `NA`, `-1` or `No grade`."""
    is_minus_one = re.fullmatch(r"[-−]1(?:[.,]0+)?", label)
    return bool(is_minus_one or _UNGRADED.fullmatch(strip_punctuation(label)))


def _normalize_label(label: str) -> int | str:
    return strip_punctuation(label) if (number := parse_number(label)) is None else number


@dataclass(frozen=True)
class GradeScale:
    """The meaning of labels.

    Attributes:
        labels: The labels that `--grades` lists for each grade. If it is empty, labels must be
            numbers or names of `classes`.
        classes: The scale that the grades index.
    """

    labels: tuple[frozenset[int | str], ...] = ()
    classes: LabelScale = ICDR

    @classmethod
    def parse(cls, grades: GradeLabels | None, classes: LabelScale = ICDR) -> Self:
        """Build the scale that `--grades` describes for `classes`.

        Raises:
            UserError: `grades` does not have one entry for each grade, or repeats a label.
        """
        unlisted = cls(classes=classes)
        if grades is None:
            return unlisted
        labels = []
        for entry in grades.split(",") if isinstance(grades, str) else grades:
            names = entry if isinstance(entry, list | tuple) else str(entry).split("+")
            labels.append(frozenset(_normalize_label(str(name)) for name in names) - {""})
        if len(labels) != len(classes) or not 0 < len(set().union(*labels)) == sum(
            map(len, labels)
        ):
            raise UserError(
                f"--grades needs {len(classes)} entries with different labels, got {grades!r}; "
                f"{unlisted.remedy}."
            )
        return cls(tuple(labels), classes)

    @property
    def remedy(self) -> str:
        """How to declare labels that are not recognized."""
        if self.classes.is_icdr:
            return GRADES_REMEDY
        placeholders = ",".join(name.upper() for name in self.classes)
        return (
            f"list the labels of each class as `prepare --grades {placeholders}`, joining several "
            "labels with +"
        )

    def get_grade(self, label: str) -> int | None:
        """Return the grade that `label` means, or None if it means none."""
        return _get_grade(self, label)

    def is_valid(self, label: str) -> bool:
        """Return whether `label` is a grade or skips its image, rather than stopping the run."""
        if self.get_grade(label) is not None or is_ungraded_marker(label):
            return True
        if not self.classes.is_icdr and parse_number(label) is None:
            return False  # Skipping it could drop a misspelt class.
        # An unlisted ICDR number suggests that two sources use different scales.
        return bool(self.labels) and (
            parse_number(label) not in ICDR.grades or not all(self.labels)
        )

    def check_unambiguous(self, labels: Collection[str], description: str) -> None:
        """Check that all the distinct `labels` of one data set fit only this scale.

        Raises:
            UserError: The labels fit another scale too. The message starts with `description`.
        """
        if self.labels:
            return
        numbers = {parse_number(label) for label in labels if self.get_grade(label) is not None}
        has_grade_zero = any(self.get_grade(label) == 0 for label in labels)
        if not self.classes.is_icdr:
            if numbers - {None} and not has_grade_zero:
                raise UserError(f"{description} lack 0, so they may start at 1; {self.remedy}.")
            return
        remedy = f"rename them to the grades' names, such as Mild and Severe, or {GRADES_REMEDY}"
        if numbers and not has_grade_zero and "none" in map(strip_punctuation, labels):
            doubt = "include 'None', which may mean no retinopathy or no grade"
        elif None in numbers or len(numbers) < 2:
            return
        elif numbers == {0, 1}:
            doubt = "are only 0 and 1, which may mean no and yes"
            remedy = (
                "a binary label is not an ICDR grade, so name its classes, as in `prepare "
                "--classes healthy,referable`, or select a five-grade column with `prepare "
                "--grade-column`; use --grades only if 1 means exactly one ICDR grade"
            )
        elif 1 in numbers and 0 not in numbers:
            doubt = "start at 1, so they may run from 1 to 5"
        elif 0 in numbers and ICDR.max_grade not in numbers:
            top_grade = max(filter(None, numbers))
            doubt = f"run only from 0 to {top_grade}, so they may not be the five ICDR grades"
        else:
            return
        raise UserError(f"{description} {doubt}; {remedy}.")


@lru_cache(maxsize=4096)
def _get_grade(scale: GradeScale, label: str) -> int | None:
    if re.match(r"[-−]\s*\d", label):
        return None
    key = _normalize_label(label)
    for grade, labels in enumerate(scale.labels):
        if key in labels:
            return grade
    if isinstance(key, int):
        return key if key in scale.classes.grades and not scale.labels else None
    if not scale.classes.is_icdr:
        grades = {_normalize_label(name): grade for grade, name in enumerate(scale.classes)}
        return grades.get(key, grades.get(_normalize_label(_ENUMERATOR.sub("", label))))
    name = _ENUMERATOR.sub("", _QUALIFIERS.sub(" ", label))
    if is_ungraded_marker(name):
        return 0 if re.fullmatch(r"(?i)0[\W_]+none", label) else None
    # Without letters, it is a range or a fraction such as `2+` or `1/1`.
    return parse_grade(name) if re.search(r"[^\W\d_]", name) else None


ICDR_SCALE = GradeScale()
