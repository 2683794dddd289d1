"""Ordered label scales. The default is the International Clinical Diabetic Retinopathy scale.

A grade is an integer index into a scale. A severity is the continuous value on the same axis that
conditions the denoiser. A stage is a user's input for one: a number or a class name.
"""

import math
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

from .errors import UserError

if TYPE_CHECKING:
    from pydantic import GetCoreSchemaHandler
    from pydantic_core import CoreSchema

MIN_CLASS_COUNT, MAX_CLASS_COUNT = 2, 10
# A leading letter keeps a class name distinct from a grade number.
_CLASS_NAME = re.compile(r"[^\W\d_][\w -]{0,39}")
# The label of an image without a grade; `datasets` uses the same value for a missing class.
UNGRADED = -1

_GRADE_BY_NAME = {
    **dict.fromkeys(("no", "nodr", "none", "normal", "healthy"), 0),
    "mild": 1,
    "moderate": 2,
    "severe": 3,
    **dict.fromkeys(("proliferative", "proliferate", "pdr"), 4),
}
_STOP_WORDS = re.compile(
    r"non.?proliferative|npdr|diabetic|retinopathy|apparent|(?<!p)dr|grade|stage|level|class"
)


class LabelScale(tuple[str, ...]):
    """Class names from least to most severe. A grade is an index into them.

    Raises:
        ValueError: If there are too few or too many names, or one is malformed or repeated.
    """

    __slots__ = ()

    def __new__(cls, names: Iterable[str]) -> Self:
        scale = super().__new__(cls, names)
        if not MIN_CLASS_COUNT <= len(scale) <= MAX_CLASS_COUNT:
            raise ValueError(f"must have {MIN_CLASS_COUNT} to {MAX_CLASS_COUNT} names")
        if not all(isinstance(name, str) and _CLASS_NAME.fullmatch(name) for name in scale):
            raise ValueError(
                "must be names of up to 40 letters, digits, spaces, hyphens or underscores that "
                "start with a letter"
            )
        if len({re.sub(r"[\W_]", "", name.casefold()) for name in scale}) < len(scale):
            raise ValueError("must have distinct names")
        return scale

    @classmethod
    def __get_pydantic_core_schema__(cls, _: type, handler: "GetCoreSchemaHandler") -> "CoreSchema":
        from pydantic_core import core_schema  # Deferred, so that `--help` does not import it.

        return core_schema.no_info_after_validator_function(cls, handler(tuple[str, ...]))

    @property
    def is_icdr(self) -> bool:
        return self == ICDR

    @property
    def grades(self) -> range:
        return range(len(self))

    @property
    def max_grade(self) -> int:
        return len(self) - 1

    @property
    def min_large_error(self) -> int:
        """The smallest difference between two grades that counts as a gross mislabelling."""
        return len(self) // 2

    def parse_stage(self, stage: str | float, option: str = "--stage") -> float:
        """Convert a class name, or a possibly fractional grade, to a severity.

        Raises:
            UserError: If `stage` is neither. The message names `option`.
        """
        severity: float | None
        try:
            severity = float(stage)
        except (TypeError, ValueError):
            grades = {name.casefold(): grade for grade, name in enumerate(self)}
            severity = (
                parse_grade(str(stage)) if self.is_icdr else grades.get(str(stage).casefold())
            )
        if severity is None or not 0 <= severity <= self.max_grade:
            raise UserError(
                f"{option} {stage} is not a valid stage; give a number from 0 to {self.max_grade} "
                f"or one of {', '.join(self)}."
            )
        return float(severity) + 0.0  # Adding zero converts -0.0 to 0.0.

    def check_matches(self, other: "LabelScale", description: object) -> None:
        """Raise `UserError` unless `other`, the scale of what `description` names, is this one."""
        if other != self:
            raise UserError(
                f"{description} has the classes {','.join(other)}, but {','.join(self)} are "
                f"required; use data from `prepare --classes {','.join(self)}`, and a model or "
                "set that was made from such data."
            )


ICDR = LabelScale(("no_dr", "mild", "moderate", "severe", "proliferative"))


def parse_grade(text: str) -> int | None:
    """Parse an ICDR label such as `2`, `2.0`, `grade_2`, `Moderate NPDR` or `2 - moderate`.

    Returns:
        The grade, or None if `text` denotes no grade or more than one.
    """
    if re.fullmatch(r"-\s*[\d.,]+", text.strip()):
        return None
    tokens = re.findall(r"\d+(?:[.,]\d+)?|[^\W\d_]+", _STOP_WORDS.sub(" ", text.lower()))
    values = {
        _GRADE_BY_NAME.get(token) if token.isalpha() else float(token.replace(",", "."))
        for token in tokens
    }
    value = values.pop() if len(values) == 1 else None
    return int(value) if value is not None and value in ICDR.grades else None


def round_to_grade(severity: float) -> int:
    """Return the nearest grade. Halves round up, whereas `round` rounds them to even."""
    return math.floor(severity + 0.5)
