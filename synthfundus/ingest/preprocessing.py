"""Preprocessing of one photograph: decoding, cropping, validation and its masks."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from ..storage.png import encode_png
from ..transforms.fov import FieldOfView, crop_to_fov, get_aperture_mask
from .deduplication import compute_duplicate_descriptor
from .field_of_view import detect_fov
from .image_io import ImageTooLargeError, convert_to_rgb, read_rgb_image
from .mask_io import InvalidMaskError, read_lesion_mask, read_vessel_mask
from .quality import check_fundus, compute_quality
from .records import Rejection, SourceRecord, VesselAnnotation

VALID_RESOLUTIONS = range(32, 2049)
# A resolution at which every photograph is decoded at its native size, as its masks require.
NATIVE_RESOLUTION = 1 << 20

# Quality and duplicates are measured at one resolution, so `--size` does not change what is kept.
CHECK_RESOLUTION = 256
_MASK_SAMPLE_COUNT = 7


@dataclass(frozen=True)
class PreprocessedImage:
    """A photograph that passed its checks.

    Attributes:
        png_files: PNG files by column: `image`, and any of `mask`, `tracing` and `lesion_mask`.
        fov: The field of view in the decoded photograph.
        quality: The score of `compute_quality`.
        descriptor: The result of `compute_duplicate_descriptor`.
        invalid_masks: The mask files that were left out, with the reason.
    """

    png_files: dict[str, bytes]
    fov: FieldOfView
    quality: float
    descriptor: bytes
    invalid_masks: dict[Path, Rejection]


def load_photograph(
    source: Path | Image.Image, resolution: int
) -> tuple[Image.Image, FieldOfView] | Rejection:
    """Decode `source` with enough pixels for a crop of `resolution`, and detect its FOV."""
    try:
        if isinstance(source, Image.Image):
            image = convert_to_rgb(source)
        else:
            image = read_rgb_image(source, max(resolution, CHECK_RESOLUTION))
    except ImageTooLargeError as error:
        return Rejection("too_large", str(error))
    # Decoders raise many unrelated types, and one bad file must not stop a run.
    except Exception as error:
        return Rejection("unreadable", f"{' '.join(str(error).split())}; export the image again")
    if min(image.size) < VALID_RESOLUTIONS[0]:
        return Rejection("too_small", f"{image.width}x{image.height} px")
    fov = detect_fov(image)
    return Rejection("no_field_of_view") if fov is None else (image, fov)


def preprocess_record(
    record: SourceRecord, resolution: int, min_quality: float = 0
) -> PreprocessedImage | Rejection:
    """Crop a photograph and its masks to `resolution`, or return why it cannot be used."""
    if record.rejection_reason:
        return Rejection(record.rejection_reason)
    loaded = load_photograph(record.path, NATIVE_RESOLUTION if record.mask_paths else resolution)
    if isinstance(loaded, Rejection):
        return loaded
    image, fov = loaded
    crop = crop_to_fov(image, fov, CHECK_RESOLUTION)
    if rejection := check_fundus(image, crop, fov.aperture):
        return rejection
    arrays = {"image": crop if resolution == len(crop) else crop_to_fov(image, fov, resolution)}
    errors = []
    if annotation := record.vessel_annotation:
        try:
            mask = read_vessel_mask(annotation, record.path, image.size, fov)
            if not mask.has_vessel_tree(fov):
                raise InvalidMaskError(annotation.vessel_path, "not_vessels", "has no vessel tree")
            arrays |= {"mask": mask.crop(fov, resolution), "tracing": mask.encode_annotation()}
        except InvalidMaskError as error:
            errors.append(error)
    if lesions := record.lesion_annotation:
        try:
            class_ids = read_lesion_mask(lesions, record.path, image.size, fov, resolution)
            arrays["lesion_mask"] = class_ids
        except InvalidMaskError as error:
            errors.append(error)
    if errors and len(arrays) == 1 and record.grade is None:
        return errors[0].rejection
    quality = compute_quality(crop, get_aperture_mask(fov.aperture, CHECK_RESOLUTION))
    if quality < min_quality:
        return Rejection("low_quality", f"{quality:.2f} is below {min_quality}")
    return PreprocessedImage(
        {column: encode_png(pixels) for column, pixels in arrays.items()},
        fov,
        quality,
        compute_duplicate_descriptor(image, crop),
        {error.path: error.rejection for error in errors},
    )


def has_vessel_trees(annotations: Mapping[Path, VesselAnnotation]) -> bool:
    """Return whether a sample of photographs' masks shows vessels, not lesions, discs or the FOV.

    Masks that are merely unreadable or mis-sized count as vessels, so that each gets its own error.
    """
    outcomes: Counter[str] = Counter()
    for path in list(annotations)[:: len(annotations) // _MASK_SAMPLE_COUNT + 1]:
        loaded = load_photograph(path, NATIVE_RESOLUTION)
        if isinstance(loaded, Rejection):
            continue
        image, fov = loaded
        try:
            mask = read_vessel_mask(annotations[path], path, image.size, fov)
            outcomes["tree" if mask.has_vessel_tree(fov) else "spots"] += 1
        except InvalidMaskError as error:
            outcomes[error.rejection.reason] += 1
    if outcomes["tree"]:
        return outcomes["tree"] >= outcomes["spots"]
    return not (outcomes["spots"] or outcomes["not_vessels"] or outcomes["empty_mask"])
