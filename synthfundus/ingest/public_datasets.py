"""Recognition of public data sets, with their credits, terms and customary splits."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .filename_rules import strip_punctuation
from .image_io import strip_image_suffix


class PublicDataset(NamedTuple):
    """A public data set.

    Attributes:
        name: Its name in cards.
        terms: Its licence or terms of use.
        credit: Its citation.
        key: A directory name that identifies it, without punctuation and download suffixes.
        markers: A pattern for directory and table names that identify it together with `files`.
        files: A pattern for the stem of every photograph.
        grades: Its `--grades`, if it has labels besides the ICDR grades.
    """

    name: str
    terms: str
    credit: str
    key: str | None = None
    markers: str | None = None
    files: str = ""
    grades: str | None = None


class VesselSetMember(NamedTuple):
    """A photograph's data set and customary split, in a public set of vessel pairs."""

    dataset: str
    split: str


_KAGGLE_TERMS, _UNKNOWN_TERMS = "Kaggle competition rules", "not stated"
PUBLIC_DATASETS = {
    dataset.name: dataset
    for dataset in (
        PublicDataset(
            "DeepDRiD",
            "CC BY-SA 4.0",
            "Liu et al., Patterns, 2022, doi:10.1016/j.patter.2022.100512",
            key="deepdrid",
            markers=r"deepdrid.*|regularfundus.*|onlinechallenge.*",
            files=r"\d+_[lr]\d",
        ),
        PublicDataset(
            "IDRiD", "CC BY 4.0", "Porwal et al., Data 3(3):25, 2018", "idrid", ".*", r"idrid_?\d+"
        ),
        PublicDataset(
            "APTOS 2019",
            _KAGGLE_TERMS,
            "APTOS 2019 Blindness Detection",
            key="aptos",
            markers=r"aptos.*",
            files=r"[0-9a-f]{12}",
        ),
        PublicDataset(
            "ODIR-5K", _UNKNOWN_TERMS, "ODIR-5K, 2019", "odir", r"odir.*", r"\d+_(left|right)"
        ),
        PublicDataset(
            "EyePACS",
            _KAGGLE_TERMS,
            "Diabetic Retinopathy Detection, 2015",
            key="eyepacs",
            markers=r"eyepacs.*|diabeticretinopathy(detection|resized).*|trainlabels.*",
            files=r"\d+_(left|right)",
        ),
        PublicDataset(
            "DDR",
            _UNKNOWN_TERMS,
            "Li et al., 2019, doi:10.1016/j.ins.2019.06.011",
            markers=r"ddr.*|drgrading",
            files=r"007-\d+-\d+|\d{14,}",
            grades="0,1,2,3,4",
        ),
        PublicDataset(
            "Messidor",
            "research and educational use",
            "Decencière et al., 2014, doi:10.5566/ias.1155",
            markers=r"messidor.*|(annotation)?base\d\d",
            files=r"\d{8}_\d+_\d{4}_pp|im\d{6}",
        ),
        PublicDataset("DRIVE", "research use", "Staal et al., 2004, doi:10.1109/TMI.2004.825627"),
        PublicDataset("STARE", _UNKNOWN_TERMS, "Hoover et al., 2000, doi:10.1109/42.845178"),
        PublicDataset(
            "CHASE_DB1", _UNKNOWN_TERMS, "Fraz et al., 2012, doi:10.1109/TBME.2012.2205687"
        ),
        PublicDataset("HRF", "CC BY 4.0", "Budai et al., 2013, doi:10.1155/2013/154860"),
    )
}

# What downloads add to a directory's name. Any other word may mean that private images were added.
_DOWNLOAD_SUFFIX = re.compile(r"5k|v?\d|[\W_]|blindness|detection|dataset|master|main")
_MARKER_DEPTH = 4
# STARE's first ten annotated images end at this number.
_LAST_STARE_TRAINING_IMAGE = 139


def identify_dataset(
    directory: Path, photographs: Sequence[Path], tables: Sequence[Path]
) -> PublicDataset | None:
    """Return the public data set that `directory`, with these files, is a copy of."""
    key = _DOWNLOAD_SUFFIX.sub("", directory.name.lower())
    names = [*directory.parts[-_MARKER_DEPTH:], *(table.stem for table in tables)]
    datasets = sorted(PUBLIC_DATASETS.values(), key=lambda dataset: dataset.key != key)
    for dataset in datasets:
        stems = (strip_image_suffix(photograph.name).lower() for photograph in photographs)
        if dataset.key == key or (
            dataset.markers
            and any(re.fullmatch(dataset.markers, strip_punctuation(name)) for name in names)
            and all(re.fullmatch(dataset.files, stem) for stem in stems)
        ):
            return dataset
    return None


def identify_vessel_pair(photograph: Path, mask: Path) -> VesselSetMember | None:
    """Recognize a pair from DRIVE, STARE, CHASE_DB1 or HRF by the names of both of its files."""
    names = f"{photograph.name} {mask.parent.name}/{mask.name}".casefold()
    if match := re.match(r"\d\d_(training|test)\.\S+ .*/\d\d_manual\d\.", names):
        return VesselSetMember("DRIVE", _get_split(match[1] == "training"))
    if match := re.match(r"im(\d{4})\.\S+ .*/im\d{4}\.(ah|vk)\.", names):
        return VesselSetMember("STARE", _get_split(int(match[1]) <= _LAST_STARE_TRAINING_IMAGE))
    if match := re.match(r"image_(\d\d)[lr]\.\S+ .*/image_\d\d[lr]_\d(st|nd)ho\.", names):
        return VesselSetMember("CHASE_DB1", _get_split(int(match[1]) <= 4))
    if match := re.match(r"(\d\d)_(h|g|dr)\.\S+ .*/\d\d_(h|g|dr)\.", names):
        return VesselSetMember("HRF", _get_split(int(match[1]) <= 5))
    return None


def _get_split(is_training: bool) -> str:
    return "train" if is_training else "test"
