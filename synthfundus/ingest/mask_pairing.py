"""Pairing of mask files with photographs, by their names."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from .filename_rules import expand_nnunet_name, get_directory_split, parse_split
from .records import Lesion, LesionAnnotation, VesselAnnotation

_ANNOTATION = (
    r"manual\d?|manualsegm|labels?|gt|ground|truths?|groundtruths?|vessels?|seg|segs|segmentations?"
    r"|segmented|annotations?|ann|targets?|\d(?:st|nd|rd)ho|ah|vk"
)
_FOV = r"fov|fovmask|roi"
_LESIONS = {
    Lesion.MICROANEURYSM: r"ma|microaneurysms?",
    Lesion.HEMORRHAGE: r"he|ha?emorrhages?",
    Lesion.SOFT_EXUDATE: r"se|softexudates?|cws|cottonwoolspots?",
    Lesion.HARD_EXUDATE: r"ex|hardexudates?",
}
# Terms of several words, which are joined into one word before matching.
_COMPOUND = re.compile(r"(soft|hard|micro|optic|cotton) ?(exudate|aneurysm|dis[ck]|wool ?spot)")
_OPTIC_DISC = r"opticdis[ck]s?"
_MASK = "|".join([_ANNOTATION, _FOV, "masks?", _OPTIC_DISC, *_LESIONS.values()])
_LATER_OBSERVER = r"2nd|3rd|second|third|[23](?:nd|rd)ho|(?:manual|observer|expert)[2-9]|vk"
_NEUTRAL = r"images?|imgs?|im|photos?|originals?|raw|fundus|1st|first|(?:observer|expert)\d|all|set"
_PREFIX_BEFORE_NUMBER = re.compile(r"\b(image|img|im|mask|label|gt|seg)(?=\d)")
_LIST_NUMBER = re.compile(r"(?i)^(?:\d+|[a-z])\. ")
# `manual_grading` and `vessel_review` hold photographs, despite their first words.
_PHOTOGRAPH_DIRECTORY = r"grading|gradings|graded|review|reviewed|capture|upload|uploads"

# What distinguishes a file's directories from those of another data set, split or patient.
_Context = frozenset[str]


@dataclass
class MaskPairing:
    """The roles of a directory's mask files.

    Attributes:
        vessels: The vessel annotation of each photograph.
        lesions: The lesion annotation of each photograph.
        masks: Every file that is a mask.
        unpaired: Masks without a photograph, or whose photograph is ambiguous.
    """

    vessels: dict[Path, VesselAnnotation] = field(default_factory=dict)
    lesions: dict[Path, LesionAnnotation] = field(default_factory=dict)
    masks: set[Path] = field(default_factory=set)
    unpaired: list[Path] = field(default_factory=list)


class _Words(NamedTuple):
    """The words of a relative path."""

    directories: tuple[str, ...]
    name: tuple[str, ...]

    def count_matches(self, pattern: str) -> int:
        return sum(_is_match(pattern, word) for word in self.directories + self.name)

    def get_context(self) -> _Context:
        splits = filter(None, map(parse_split, self.directories + self.name))
        return frozenset([*_drop_role_words(self.directories), *splits])


def count_mask_words(path: Path) -> int:
    """Return the number of words in the relative `path` that suggest a mask."""
    return _split_path(path.parts).count_matches(_MASK)


def pair_masks(
    root: Path, files: Sequence[Path], photographs: Collection[Path] = ()
) -> MaskPairing:
    """Find the masks among `files` and match them to photographs.

    Args:
        root: The directory below which names count.
        files: All image files.
        photographs: Files that are known not to be masks.
    """

    def get_words(file: Path) -> _Words:
        return _split_path(file.parts[len(root.parts) :])

    scores = {
        file: get_words(file).count_matches(_MASK) for file in files if file not in photographs
    }
    if not any(scores.values()):
        return MaskPairing()
    named_masks = {file for file in scores if get_words(file).count_matches("masks?")}
    namesakes = defaultdict(list)
    for file in files:
        namesakes[_drop_role_words(get_words(file).name)].append(file)
    masks_by_photograph: dict[Path, list[Path]] = defaultdict(list)
    for group in (group for group in namesakes.values() if len(group) > 1):
        min_score = min(scores.get(file, 0) for file in group)
        owners = (f for f in group if scores.get(f, 0) == min_score and f not in named_masks)
        index = _ContextIndex({file: get_words(file).get_context() for file in owners})
        for mask in (file for file in group if scores.get(file, 0) > min_score):
            split = get_directory_split(root, mask)
            matches = [
                file
                for file in index.find_nearest(get_words(mask).get_context())
                if not split or get_directory_split(root, file) in (split, None)
            ]
            if len(matches) == 1:
                masks_by_photograph[matches[0]].append(mask)

    pairing = MaskPairing(masks={mask for masks in masks_by_photograph.values() for mask in masks})
    mask_counts = Counter(mask.parent for mask in pairing.masks)
    photograph_directories = {photograph.parent for photograph in masks_by_photograph}
    for file, score in scores.items():
        if not score or file in pairing.masks or file in masks_by_photograph:
            continue
        # A weaker word, such as `labels`, marks a lone file as a mask only among paired masks.
        is_named = any(_is_match(_MASK, word) for word in get_words(file).name)
        is_among_masks = mask_counts[file.parent] and (
            is_named or file.parent not in photograph_directories
        )
        if file in named_masks or is_among_masks:
            pairing.unpaired.append(file)
    for photograph, masks in masks_by_photograph.items():
        _assign_roles(pairing, photograph, get_words(photograph), {m: get_words(m) for m in masks})
    pairing.masks.update(pairing.unpaired)
    return pairing


class _ContextIndex:
    """Finds the files whose context equals, contains or is contained in a given one."""

    def __init__(self, contexts: dict[Path, _Context]) -> None:
        self._files: dict[_Context, list[Path]] = defaultdict(list)
        self._by_word: dict[str | None, list[_Context]] = defaultdict(list)
        self._by_rarest_word: dict[str | None, list[_Context]] = defaultdict(list)
        for file, context in contexts.items():
            self._files[context].append(file)
        for context in self._files:
            for word in (*context, None):
                self._by_word[word].append(context)
        for context in self._files:
            self._by_rarest_word[self._get_rarest_word(context)].append(context)

    def find_nearest(self, context: _Context) -> list[Path]:
        if context in self._files:
            return self._files[context]
        # Only nested contexts count: two different words mean two data sets, splits or patients.
        nested = [c for c in self._by_word[self._get_rarest_word(context)] if context < c]
        nested += [
            c for word in (*context, None) for c in self._by_rarest_word[word] if c < context
        ]
        distance = min((len(other ^ context) for other in nested), default=0)
        return [file for c in nested if len(c ^ context) == distance for file in self._files[c]]

    def _get_rarest_word(self, context: _Context) -> str | None:
        return min(context, key=lambda word: len(self._by_word[word]), default=None)


def _assign_roles(
    pairing: MaskPairing, photograph: Path, photograph_words: _Words, masks: dict[Path, _Words]
) -> None:
    """Record which of a photograph's `masks` show lesions, vessels and the field of view."""

    def count_extra_words(words: _Words, pattern: str) -> int:
        return words.count_matches(pattern) - photograph_words.count_matches(pattern)

    lesions: dict[Lesion, Path] = {}
    remaining = {}
    for mask, words in masks.items():
        classes = (lesion for lesion in _LESIONS if count_extra_words(words, _LESIONS[lesion]) > 0)
        if lesion := next(classes, None):
            lesions.setdefault(lesion, mask)
        elif not words.count_matches(_OPTIC_DISC):
            remaining[mask] = words
    if lesions:
        pairing.lesions[photograph] = tuple(sorted(lesions.items()))
    if annotation := _select_vessel_annotation(photograph_words.get_context(), remaining):
        pairing.vessels[photograph] = annotation
    else:
        pairing.unpaired += remaining


def _select_vessel_annotation(
    context: _Context, masks: dict[Path, _Words]
) -> VesselAnnotation | None:
    """Select the first observer's mask. Beside a named annotation, a `mask` is the FOV."""
    fov_masks = [mask for mask, words in masks.items() if words.count_matches(_FOV)]
    # Further words, as in `disc_masks`, indicate masks of something else.
    extra_words = {m: masks[m].get_context() - context for m in masks if m not in fov_masks}
    min_count = min(map(len, extra_words.values()), default=0)
    candidates = [mask for mask, words in extra_words.items() if len(words) == min_count]
    if len({extra_words[mask] for mask in candidates}) != 1:
        return None
    scores = {mask: masks[mask].count_matches(_ANNOTATION) for mask in candidates}
    if len(set(scores.values())) > 1:
        weakest = (mask for mask in candidates if scores[mask] == min(scores.values()))
        fov_masks += [mask for mask in weakest if masks[mask].count_matches("masks?")]
    vessel_mask = min(
        (mask for mask in candidates if mask not in fov_masks),
        key=lambda mask: (masks[mask].count_matches(_LATER_OBSERVER), mask),
    )
    return VesselAnnotation(vessel_mask, min(fov_masks, default=None))


def _split_path(parts: tuple[str, ...]) -> _Words:
    directories = tuple(word for part in parts[:-1] for word in _split_directory_name(part))
    name = _split_name(re.sub(r"(?i)\.\w+(\.gz)?$", "", parts[-1]))
    is_nnunet_image = len(parts) > 1 and parts[-2] in ("imagesTr", "imagesTs")
    # These suffixes are nnU-Net's channel number and IDRiD's optic disc, which is no right eye.
    if (is_nnunet_image and name[-1:] == ("0000",)) or (
        name[-1:] == ("od",) and any(_is_match(_OPTIC_DISC, word) for word in directories)
    ):
        name = name[:-1]
    return _Words(directories, name)


@lru_cache(maxsize=4096)
def _split_directory_name(name: str) -> tuple[str, ...]:
    words = _split_name(_LIST_NUMBER.sub("", expand_nnunet_name(name)))
    if any(_is_match(_PHOTOGRAPH_DIRECTORY, word) for word in words) and "masks" not in words:
        return tuple(word for word in words if not _is_match(_MASK, word))
    return words


def _split_name(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"[\W_]+", " ", re.sub(r"([a-z]{2})([A-Z][a-z])", r"\1 \2", name)).casefold()
    return tuple(_PREFIX_BEFORE_NUMBER.sub(r"\1 ", _COMPOUND.sub(_join_words, spaced)).split())


def _join_words(match: re.Match[str]) -> str:
    return match[0].replace(" ", "")


def _drop_role_words(words: tuple[str, ...]) -> tuple[str, ...]:
    """Return `words` without those that only say what kind of file it is."""
    role = f"{_MASK}|{_LATER_OBSERVER}|{_NEUTRAL}"
    return tuple(word for word in words if not _is_match(role, word) and not parse_split(word))


@lru_cache(maxsize=4096)
def _is_match(pattern: str, word: str) -> bool:
    return re.fullmatch(pattern, word) is not None
