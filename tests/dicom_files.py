"""Photographs in the DICOM encodings that cameras and archives export."""

import io

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate


def save_dicom(image, path, bit_depth=8, syntax=uid.ExplicitVRLittleEndian, **tags):
    """Write `image` to `path`. With no `syntax`, the file has no preamble and no meta header."""
    dataset = Dataset()
    dataset.file_meta, dataset.SOPInstanceUID = FileMetaDataset(), "1.2.3"
    dataset.SOPClassUID = uid.OphthalmicPhotography8BitImageStorage
    pixels = np.asarray(image, "u1" if bit_depth == 8 else "u2") << (bit_depth - 8)
    dataset.set_pixel_data(pixels, "RGB", bit_depth)
    dataset.update(tags)
    if syntax is None:
        del dataset.file_meta
        dataset.save_as(path, implicit_vr=True)
        return
    dataset.file_meta.TransferSyntaxUID = syntax
    if syntax.is_compressed:
        image.save(buffer := io.BytesIO(), "JPEG", quality=95)
        dataset.PixelData = encapsulate([buffer.getvalue()])
        dataset.PhotometricInterpretation = "YBR_FULL_422"
    dataset.save_as(path, enforce_file_format=True)
