"""PNG encoding and decoding. Worker processes import this module, so keep its imports light."""

import io

import numpy as np
from PIL import Image


def decode_png(png: bytes) -> np.ndarray:
    """Decode PNG bytes to a (height, width) or (height, width, channels) array."""
    return np.asarray(Image.open(io.BytesIO(png)))


def encode_png(pixels: np.ndarray) -> bytes:
    """Encode a (height, width) or (height, width, 3) uint8 array as PNG."""
    buffer = io.BytesIO()
    # Run-length matching compresses photographs as well as zlib's default strategy, but faster.
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1, compress_type=Image.RLE)
    return buffer.getvalue()
