"""Recognition and decoding of image files: every format of Pillow and pydicom."""

import gzip
import io
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

# Below Pillow's decompression-bomb limit, and three times the largest fundus camera's output.
MAX_PIXEL_COUNT = 80_000_000
# The key of a text chunk in every PNG file that `counterfactual` writes.
COUNTERFACTUAL_PNG_KEY = "synthfundus counterfactual"

_MAX_DECOMPRESSED_BYTES = 1 << 29
_DICOM_SUFFIXES = {".dcm", ".dicom", ".dic", ".ima"}
# Pillow registers these formats, but they hold documents, video or arrays, not photographs.
_NON_IMAGE_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "ICNS", "ICO", "MPEG", "PDF", "WMF"}
# Image formats that Pillow cannot decode, with a package that can.
_DECODER_PACKAGES = {
    **dict.fromkeys((".heic", ".heif"), "pillow-heif"),
    **dict.fromkeys((".arw", ".cr2", ".cr3", ".dng", ".nef"), "rawpy"),
    ".jxl": "pillow-jxl-plugin",
    ".nii": "nibabel",
}
_MAGIC_NUMBERS = (b"\xff\xd8\xff", b"\x89PNG", b"II*\x00", b"MM\x00*")


class ImageTooLargeError(ValueError):
    """An image's header declares more than `MAX_PIXEL_COUNT` pixels."""

    def __init__(self) -> None:
        super().__init__(f"over {MAX_PIXEL_COUNT // 10**6} million pixels; downscale it")


def strip_image_suffix(name: str) -> str:
    """Return a file `name` without its image extension. Other dots, as in a DICOM UID, remain."""
    stem, dot, suffix = (name[:-3] if name[-3:].lower() == ".gz" else name).rpartition(".")
    return stem if stem and dot + suffix.lower() in _get_image_suffixes() else name


def is_image(path: Path) -> bool:
    """Return whether `path` has an image extension or starts with an image format's signature."""
    if strip_image_suffix(path.name) != path.name:
        return True
    return _read_prefix(path).startswith(_MAGIC_NUMBERS) or _is_dicom(path)


def open_image(path: Path) -> Image.Image:
    """Open an image file, which may be gzipped or DICOM.

    Raises:
        ImageTooLargeError: Before any pixel is decoded.
        Exception: Any error of the format's decoder.
    """
    if _is_dicom(path):
        return _decode_dicom(path)
    source: Path | io.BytesIO = path
    if path.suffix.lower() == ".gz":
        with gzip.open(path) as stream:  # Given the stream, Pillow would map the compressed file.
            source = io.BytesIO(stream.read(_MAX_DECOMPRESSED_BYTES))
    try:
        image = Image.open(source)
    except Image.DecompressionBombError:
        raise ImageTooLargeError from None
    except Image.UnidentifiedImageError:
        if package := _DECODER_PACKAGES.get(Path(path.name.lower().removesuffix(".gz")).suffix):
            raise ValueError(f"Pillow has no decoder for this format; {package} has one") from None
        raise
    if image.width * image.height > MAX_PIXEL_COUNT:
        image.close()
        raise ImageTooLargeError
    return image


def read_rgb_image(path: Path, min_resolution: int) -> Image.Image:
    """Decode `path` as upright 8-bit RGB, with enough pixels for a crop of `min_resolution`."""
    with open_image(path) as file:
        # A JPEG decodes several times faster at a fraction of its size.
        file.draft("RGB", (min_resolution * 3 // 2, min_resolution * 3 // 2))
        return convert_to_rgb(file)


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return an upright 8-bit RGB copy of `image`."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip these values to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # A transparent pixel may hold any colour.
        background = Image.new("RGBA", image.size, "black")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")


def read_orientation(path: Path) -> int:
    """Return the EXIF orientation of an image file, which is 1 if it is upright."""
    with open_image(path) as file:
        return file.getexif().get(ExifTags.Base.Orientation) or 1


def read_dicom_patient(path: Path) -> str:
    """Return the PatientID of a DICOM file, or "" if `path` is another kind of file."""
    if not _is_dicom(path):
        return ""
    import pydicom  # Imported late, because few sources have DICOM files.

    try:
        dataset = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        return str(dataset.get("PatientID") or "")
    except Exception:  # Decoding rejects the file later and reports the reason.
        return ""


@cache
def _get_image_suffixes() -> frozenset[str]:
    formats = Image.registered_extensions()
    suffixes = (suffix for suffix, name in formats.items() if name not in _NON_IMAGE_FORMATS)
    return frozenset({*suffixes, *_DICOM_SUFFIXES, *_DECODER_PACKAGES})


def _read_prefix(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(132)


def _is_dicom(path: Path) -> bool:
    if strip_image_suffix(path.name) != path.name or path.name == "DICOMDIR":
        return path.suffix.lower() in _DICOM_SUFFIXES
    prefix = _read_prefix(path)
    # Without a preamble, a file starts with a low element of the tag group 0002 or 0008.
    starts_with_tag = prefix[:2] in (b"\x02\x00", b"\x08\x00") and prefix[3:4] == b"\x00"
    return prefix[128:] == b"DICM" or starts_with_tag


def _decode_dicom(path: Path) -> Image.Image:
    """Return the first frame, without any of the tags."""
    import pydicom
    from pydicom import uid
    from pydicom.pixels import apply_color_lut, pixel_array

    # `pixel_array(path)` neither inflates a deflated file nor reads one without a preamble.
    dataset = pydicom.dcmread(path, defer_size="1 MB", force=True)
    if dataset.Rows * dataset.Columns > MAX_PIXEL_COUNT:
        raise ImageTooLargeError
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit, _ = dataset.original_encoding
        syntax = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    pixels, bit_depth = pixel_array(dataset, index=0), dataset.BitsStored
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, dataset)
        bit_depth = 8 * pixels.itemsize
    return Image.fromarray((pixels >> max(bit_depth - 8, 0)).astype(np.uint8))
