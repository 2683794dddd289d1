"""Interpretation of words in file names, directory names and table cells."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from .image_io import strip_image_suffix

_SPLITS_BY_WORD = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "dev"), "validation"),
    **dict.fromkeys(
        ("test", "testing", "testset", "holdout", "heldout", "eval", "evaluation"), "test"
    ),
}
_NNUNET_DIRECTORY = re.compile(r"(images|labels)(Tr|Ts)")
_EYES_BY_WORD = {
    **dict.fromkeys(("left", "l", "lt", "le", "os", "oe", "lefteye"), "left"),
    **dict.fromkeys(("right", "r", "rt", "re", "od", "righteye"), "right"),
}
_SPLIT_DIRECTORY_FILLERS = {"a", "b", "c", "set", "data", "images"}
_INTEGER = re.compile(r"0*(\d+)(?:[.,]0+)?")
_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_DATE = re.compile(
    rf"(?<!\d)(?:{_YEAR}[-_.]?{_MONTH}[-_.]?{_DAY}|{_DAY}[-_.]?{_DAY}[-_.]?{_YEAR})"
    r"(?:[-_ t]?[0-2]\d[-_.:]?[0-5]\d[-_.:]?[0-5]\d)?(?!\d)"
)
# An eye that follows a number without a separator, as in `Image_01L`.
_ATTACHED_EYE = re.compile(r"(?<=\d)(?=(?:left|right|od|os|[lr]e?)\d?(?![^\W_]))")


class ParsedName(NamedTuple):
    """The parts of a file or directory name such as `P101_20230103_OD_2`.

    Attributes:
        tokens: Its words and numbers, except dates and eyes.
        prefix_length: The number of tokens before the first date or eye, or None if it has neither.
        eye: "left" or "right".
        date: The first date, as it is written.
    """

    tokens: tuple[str, ...]
    prefix_length: int | None
    eye: str | None
    date: str | None


def normalize_name(name: str) -> str:
    """Return `name` in a form that ignores case and Unicode composition."""
    return unicodedata.normalize("NFKC", name).casefold()


def normalize_id(text: str) -> str:
    """Return `text` in a form that also ignores how spreadsheets rewrite 007 as 7 or 7.0."""
    return match[1] if (match := _INTEGER.fullmatch(text)) else normalize_name(text)


def strip_punctuation(text: str) -> str:
    """Return the letters and digits of `text` in lower case."""
    return re.sub(r"[\W_]", "", text.lower())


def expand_nnunet_name(name: str) -> str:
    """Return `images_train` for nnU-Net's `imagesTr`, and so on. Other names are unchanged."""
    match = _NNUNET_DIRECTORY.fullmatch(name)
    return f"{match[1]}_{'train' if match[2] == 'Tr' else 'test'}" if match else name


def split_words(name: str) -> list[str]:
    """Return the lower-case words of a name such as `trainLabels` or `a. Training Set`."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


@lru_cache(maxsize=4096)
def parse_split(name: str) -> str | None:
    """Return the split that `name` mentions, or None unless it mentions exactly one."""
    splits = {_SPLITS_BY_WORD.get(word) for word in split_words(expand_nnunet_name(name))} - {None}
    return splits.pop() if len(splits) == 1 else None


def parse_eye(word: str) -> str | None:
    """Return "left" or "right" for a word such as `OS`, `Right eye` or `l2`, else None."""
    return _EYES_BY_WORD.get(re.sub(r"(?<=\D)\d$", "", strip_punctuation(word)))


@lru_cache(maxsize=4096)
def parse_file_name(name: str) -> ParsedName:
    """Split the last component of the path `name` into its parts."""
    stem = normalize_name(strip_image_suffix(name.replace("\\", "/").rpartition("/")[2]))
    tokens: list[str] = []
    prefix_length = eye = None
    for token in re.findall(r"[^\W_]+|\0", _ATTACHED_EYE.sub(" ", _DATE.sub("\0", stem))):
        if token == "\0" or parse_eye(token):
            eye = eye or parse_eye(token)
            prefix_length = len(tokens) if prefix_length is None else prefix_length
        elif token != "eye":
            tokens.append(normalize_id(token))
    date = _DATE.search(stem)
    return ParsedName(tuple(tokens), prefix_length, eye, date[0] if date else None)


def get_directory_names(root: Path, path: Path) -> tuple[str, ...]:
    """Return the names of the directories between `root` and the file `path`, outermost first."""
    return path.parts[len(root.parts) : -1]


def get_directory_split(root: Path, path: Path) -> str | None:
    """Return the split named by the outermost directory between `root` and `path` that has one."""
    return next(filter(None, map(parse_split, get_directory_names(root, path))), None)


def get_dataset_root(directory: Path, other_directories: Sequence[Path] = ()) -> Path:
    """Return the parent of `directory` if it is one split of a data set, else `directory`.

    It is a split if it has a name like `val`, or like `clinic_test` beside a `clinic_train` in
    `other_directories`. A lone `test_run` is not.
    """
    if not (split := parse_split(directory.name)):
        return directory
    words = [word for word in split_words(directory.name) if word not in _SPLIT_DIRECTORY_FILLERS]
    siblings = (other for other in other_directories if other.parent == directory.parent)
    has_sibling = any(parse_split(sibling.name) not in (split, None) for sibling in siblings)
    return directory.parent if len(words) == 1 or has_sibling else directory
