"""Reconstruction of files from the xorbs and shards that a Xet client uploads."""

import struct

import pyarrow as pa

_RECORD_SIZE = 48


def _format_hash(raw):
    return "".join(f"{word:016x}" for word in struct.unpack("<4Q", raw))


def parse_xorb_chunks(body):
    chunks, offset = [], 0
    while (
        offset < len(body) and body[offset] == 0
    ):  # Chunks start with version 0, and the footer with ASCII.
        compressed_size, scheme = (
            int.from_bytes(body[offset + 1 : offset + 4], "little"),
            body[offset + 4],
        )
        size, data = (
            int.from_bytes(body[offset + 5 : offset + 8], "little"),
            body[offset + 8 : offset + 8 + compressed_size],
        )
        if scheme:
            data = pa.decompress(data, size, codec="lz4", asbytes=True)
        if scheme == 2:  # Byte grouping by 4 was applied before compression.
            interleaved, start = bytearray(size), 0
            for lane in range(4):
                end = start + len(range(lane, size, 4))
                interleaved[lane::4], start = data[start:end], end
            data = bytes(interleaved)
        chunks.append(data)
        offset += 8 + compressed_size
    return chunks


def parse_shard_files(body, xorbs):
    """Return the content of each file that a shard describes, by Xet hash."""
    files, offset = {}, _RECORD_SIZE
    while body[offset : offset + 32] != b"\xff" * 32:
        file_hash, flags, count = struct.unpack_from("<32sII", body, offset)
        terms = [
            struct.unpack_from("<32s4I", body, offset + _RECORD_SIZE * (1 + n))
            for n in range(count)
        ]
        files[_format_hash(file_hash)] = b"".join(
            chunk
            for xorb, _, _, start, end in terms
            for chunk in xorbs[_format_hash(xorb)][start:end]
        )
        offset += _RECORD_SIZE * (1 + count + count * (flags >> 31) + (flags >> 30 & 1))
    return files
