"""Inference of patients, and of augmented copies, from file and directory names."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..runtime.errors import UserError
from .filename_rules import (
    get_directory_names,
    normalize_id,
    normalize_name,
    parse_eye,
    parse_file_name,
    parse_split,
)
from .image_io import strip_image_suffix

# An inferred id that more images share belongs to a camera or a batch, not to a patient.
_MAX_IMAGES_PER_PATIENT = 40
# Fewer distinct values may be sites, visits or folds.
_MIN_PATIENT_COUNT = 8
_LABELLED_ID = re.compile(r"(?<![^\W_])(?:p|pt|pat|pid|patient|sub|subj|subject|mrn)[_\- ]?\d+")
# The end of a name such as `A17_2`, which numbers the photographs of one id.
_PHOTOGRAPH_NUMBER = re.compile(r"\d[_\- ]\d$")
_STRUCTURAL_DIRECTORY = re.compile(
    r"(?:images?|imgs?|photos?|fundus|data|visit|session|ses|fold|batch|year|version|v)[_\- ]?\d*"
)
_AUGMENTATION = (
    r"(?:aug(?:mented)?|rot(?:ated?)?|[hv]?flip(?:ped)?|mirror(?:ed)?|zoom(?:ed)?|crop(?:ped)?"
    r"|shift(?:ed)?|shear(?:ed)?|blur(?:red)?|nois[ey]|bright(?:ness)?|contrast|clahe|copy)"
)
_COPY_MARKER = re.compile(
    rf"^aug(?:mented)?[_\- ]+(?:\d{{1,2}}[_\- ]+(?=.))?|[_\- ]+{_AUGMENTATION}(?![a-z]).*"
    r"|_(?:jpe?g|png|tiff?|bmp)\.rf\..*"
)


class PatientId(NamedTuple):
    """A normalized patient id, and a description of the evidence for it."""

    value: str
    evidence: str


def compile_patient_pattern(pattern: str) -> re.Pattern[str]:
    """Compile `--patient-pattern`, raising `UserError` if it is not a regular expression."""
    try:
        return re.compile(pattern)
    except re.error as error:
        raise UserError(f"--patient-pattern {pattern!r} is invalid: {error}; correct it.") from None


def match_patient_pattern(pattern: re.Pattern[str], root: Path, image: Path) -> PatientId | None:
    """Search the file name, then the path below `root`. The id is the first group, if any."""
    relative_path = "/".join((*get_directory_names(root, image), image.name))
    match = pattern.search(image.name) or pattern.search(relative_path)
    text = match and match[min(pattern.groups, 1)]
    return PatientId(normalize_id(text), "--patient-pattern") if text else None


def infer_patients_from_names(images: Sequence[Path]) -> dict[Path, str]:
    """Return the patient of each file name that has a labelled id, an eye, a date or a counter."""
    patients, numbered, templates = {}, {}, defaultdict(list)
    for image in images:
        name = parse_file_name(image.name)
        if name.prefix_length is not None and name.tokens:
            templates[name.prefix_length].append((image, name.tokens))
        elif name.date and name.eye:  # An id of eight digits can look like a date.
            patients[image] = name.date
        elif labelled_id := _LABELLED_ID.search(normalize_name(image.name)):
            patients[image] = "_".join(parse_file_name(labelled_id[0]).tokens)
        elif len(image.parts) > 1 and parse_eye(image.parts[-2]):
            patients[image] = "_".join(name.tokens)
        elif len(name.tokens) > 1 and _PHOTOGRAPH_NUMBER.search(strip_image_suffix(image.name)):
            numbered[image] = "_".join(name.tokens[:-1])
    if _MIN_PATIENT_COUNT <= len(set(numbered.values())) < len(numbered):
        patients |= numbered
    for prefix_length, members in templates.items():
        patients |= _select_identifying_prefixes(dict(members), prefix_length)
    return _drop_large_groups(patients)


def infer_patients(
    root: Path,
    images: Sequence[Path],
    patients_by_name: Mapping[Path, str],
    grade_depths: Mapping[Path, int],
) -> dict[Path, PatientId]:
    """Choose between the patients that file names and directory names suggest.

    Args:
        root: The directory below which directory names count.
        images: The photographs.
        patients_by_name: The result of `infer_patients_from_names`.
        grade_depths: The depth below `root` of each photograph's grade directory, if it has one.
    """
    by_directory = _infer_patients_from_directories(root, images, grade_depths)
    pairs = {(patients_by_name[i], by_directory[i]) for i in by_directory if i in patients_by_name}
    name_count, directory_count = (len({pair[side] for pair in pairs}) for side in (0, 1))
    if name_count == len(pairs):  # No name spans two directories, so directories are coarser.
        prefers_names = False
    elif directory_count == len(pairs):
        prefers_names = name_count >= _MIN_PATIENT_COUNT
    else:
        prefers_names = name_count > directory_count
    names = {image: PatientId(value, "file names") for image, value in patients_by_name.items()}
    directories = {i: PatientId(value, "directory names") for i, value in by_directory.items()}
    return directories | names if prefers_names else names | directories


def infer_original_names(images: Sequence[Path]) -> dict[Path, str]:
    """Return a name that augmented copies share with their original: `a` for `a_rot90`."""
    stems = {image: normalize_name(strip_image_suffix(image.name)) for image in images}
    stripped = {image: _COPY_MARKER.sub("", stem) for image, stem in stems.items()}
    copied = {stripped[image] for image, stem in stems.items() if stripped[image] != stem}
    originals = {image: name for image, name in stripped.items() if name in copied}
    # Any suffix marks a copy if the name without it is another file of the same directory.
    images_by_stem = {(image.parts[:-1], stem): image for image, stem in stems.items()}
    for image, stem in stems.items():
        prefixes = (stem[: separator.start()] for separator in re.finditer(r"[_\- ]", stem))
        matches = (images_by_stem.get((image.parts[:-1], prefix)) for prefix in prefixes)
        if image not in originals and (original := next(filter(None, matches), None)):
            originals[image] = originals.setdefault(original, str(original))
    return _drop_large_groups(originals)


def _select_identifying_prefixes(
    tokens_by_image: Mapping[Path, tuple[str, ...]], prefix_length: int
) -> dict[Path, str]:
    """Return the shortest leading tokens that tell patients apart, so that visits are joined."""
    max_length = max(map(len, tokens_by_image.values()))
    for length in range(1, max_length + 1):
        ids = {image: "_".join(tokens[:length]) for image, tokens in tokens_by_image.items()}
        values = set(ids.values())
        if len(ids) > _MAX_IMAGES_PER_PATIENT * len(values):
            continue
        if length > prefix_length and len(values) == len(ids):  # These number the files.
            break
        is_specific = len(values) > 1 or any(map(str.isdigit, "".join(values)))
        if len(values) >= _MIN_PATIENT_COUNT or (length >= prefix_length and is_specific):
            return ids
    return {}


def _infer_patients_from_directories(
    root: Path, images: Sequence[Path], grade_depths: Mapping[Path, int]
) -> dict[Path, str]:
    """Use the outermost depth whose directories are many and small, or are evidently patients."""
    ids_by_depth: dict[int, dict[Path, str]] = defaultdict(dict)
    evident: dict[int, set[Path]] = defaultdict(set)
    for image in images:
        names = get_directory_names(root, image)
        grade_depth = grade_depths.get(image, len(names))
        for depth, name in enumerate(map(normalize_name, names)):
            tokens = parse_file_name(name).tokens
            is_structural = parse_split(name) or _STRUCTURAL_DIRECTORY.fullmatch(name)
            if tokens and depth != grade_depth and not is_structural:
                ids_by_depth[depth][image] = "_".join(
                    tokens[: parse_file_name(name).prefix_length] or tokens
                )
                is_anonymous = depth == len(names) - 1 and not parse_file_name(image.name).tokens
                if depth > grade_depth or is_anonymous or _LABELLED_ID.search(name):
                    evident[depth].add(image)
    patients: dict[Path, str] = {}
    for depth in sorted(ids_by_depth):
        ids = _drop_large_groups(ids_by_depth[depth])
        if len(set(ids.values())) < _MIN_PATIENT_COUNT:
            ids = {image: value for image, value in ids.items() if image in evident[depth]}
        patients = ids | patients
    return patients


def _drop_large_groups(ids: dict[Path, str]) -> dict[Path, str]:
    counts = Counter(ids.values())
    return {
        image: value for image, value in ids.items() if counts[value] <= _MAX_IMAGES_PER_PATIENT
    }
