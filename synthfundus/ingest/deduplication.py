"""Search for duplicates, rotated copies and repeated photographs of one eye.

Full descriptors stay on disk. Short keys in memory select candidate pairs, and only those pairs
are compared in full.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import cache
from itertools import batched
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ..runtime.logging import track_progress
from ..transforms.descriptors import (
    DESCRIPTOR_LENGTH,
    GRID_SIZE,
    MIRRORED,
    UPRIGHT,
    compute_descriptors,
    compute_detail_maps,
    compute_shading_descriptors,
)
from .field_of_view import crop_tilted_fov

# Descriptor correlations. On 9,642 public photographs, files saved twice score above 0.93, one eye
# photographed twice up to 0.9, and different eyes behind one dirty lens below 0.7.
SAME_EYE_THRESHOLD = 0.7
_DUPLICATE_THRESHOLD = 0.92
# The best of all rotations is higher by chance, so it needs a higher threshold.
_ROTATED_COPY_THRESHOLD = 0.75
# Heavy compression can lower a duplicate's correlation to this. Its shading then decides.
_COMPRESSED_DUPLICATE_THRESHOLD, _SAME_SHADING_THRESHOLD = 0.5, 0.975

# The polar grid of the detail map. Its radii, as fractions of the FOV's, avoid flat edges.
_RING_RADII, _ANGLE_COUNT = torch.linspace(0.12, 0.62, 20), 192
_FREQUENCY_COUNT, _KEY_FREQUENCY_COUNT = 48, 16
_PROJECTION_LENGTH = 96
# A pair is a candidate if either of its keys correlates this much.
_PROJECTION_THRESHOLD, _INVARIANT_THRESHOLD = 0.45, 0.45
_BLOCK_SIZE, _MAX_CANDIDATES_PER_BLOCK = 1024, 8

IndexPair = tuple[int, int]


class Match(Enum):
    """How two photographs are related."""

    DUPLICATE = "the same photograph"
    MIRRORED_DUPLICATE = "the same photograph, mirrored"
    SAME_EYE = "another photograph of the same eye, or a rotated copy"


class _Descriptors(NamedTuple):
    """A batch of decoded descriptors."""

    detail: Tensor  # (batch, DESCRIPTOR_LENGTH)
    shading: Tensor  # (batch, 2, length): upright and mirrored.
    spectrum: Tensor  # (batch, rings, frequencies), complex: the angular spectrum of each ring.

    @classmethod
    def decode(cls, descriptors: Iterable[bytes]) -> Self:
        rows = np.stack([np.frombuffer(descriptor, np.float16) for descriptor in descriptors])
        lengths = DESCRIPTOR_LENGTH, len(_RING_RADII) * _FREQUENCY_COUNT * 2
        detail, spectrum, shading = (
            torch.from_numpy(rows).float().tensor_split(np.cumsum(lengths).tolist(), 1)
        )
        spectrum = spectrum.reshape(len(rows), len(_RING_RADII), -1, 2).contiguous()
        return cls(detail, shading.unflatten(1, (2, -1)), torch.view_as_complex(spectrum))

    def mirror_detail(self) -> Tensor:
        return self.detail.unflatten(1, (GRID_SIZE, GRID_SIZE)).flip(2).flatten(1)


def compute_duplicate_descriptor(image: Image.Image, crop: np.ndarray) -> bytes:
    """Return what `find_matches` compares, for a photograph and the uint8 `crop` of its FOV."""
    batch, tilted_crop = torch.from_numpy(crop)[None], crop_tilted_fov(image)
    maps = compute_detail_maps(
        batch if tilted_crop is None else torch.from_numpy(tilted_crop)[None]
    )
    rings = F.grid_sample(maps, _get_polar_grid(), align_corners=False)[0, 0]
    # Each ring counts in proportion to its area. Its mean is vignetting, which all eyes share.
    spectrum = torch.fft.rfft(rings)[:, 1 : _FREQUENCY_COUNT + 1] * _RING_RADII.sqrt()[:, None]
    components = (
        compute_descriptors(batch, UPRIGHT).flatten(),
        F.normalize(torch.view_as_real(spectrum).flatten(), dim=0),
        compute_shading_descriptors(batch, UPRIGHT + MIRRORED).flatten(),
    )
    return torch.cat(components).half().numpy().tobytes()


def find_matches(count: int, get_descriptor: Callable[[int], bytes]) -> dict[IndexPair, Match]:
    """Return the related pairs among `count` photographs, by their ascending indices."""
    if count < 2:
        return {}
    candidates = sorted(set(_find_candidates(*_compute_keys(count, get_descriptor))))
    matches: dict[IndexPair, Match] = {}
    with track_progress("Comparing similar photographs") as update_progress:
        for number, pairs in enumerate(batched(candidates, 256)):
            first, second = (
                _Descriptors.decode(map(get_descriptor, indices))
                for indices in zip(*pairs, strict=True)
            )
            results = zip(pairs, _classify_pairs(first, second), strict=True)
            matches |= {pair: match for pair, match in results if match}
            update_progress(256 * number + len(pairs), len(candidates))
    return matches


def find_clusters(count: int, links: Iterable[IndexPair]) -> list[list[int]]:
    """Return the connected components of the indices below `count`."""
    edges = np.array(list(links), int).reshape(-1, 2).T
    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(count, count))
    clusters = defaultdict(list)
    for index, label in enumerate(connected_components(graph, directed=False)[1]):
        clusters[label].append(index)
    return list(clusters.values())


def _compute_keys(count: int, get_descriptor: Callable[[int], bytes]) -> tuple[Tensor, Tensor]:
    """Return a random projection of each detail descriptor, and a rotation-invariant key."""
    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(DESCRIPTOR_LENGTH, _PROJECTION_LENGTH, generator=generator)
    projections = torch.empty(count, 2 * _PROJECTION_LENGTH, dtype=torch.half)
    invariants = torch.empty(count, len(_RING_RADII) * _KEY_FREQUENCY_COUNT, dtype=torch.half)
    with track_progress("Indexing photographs") as update_progress:
        for indices in batched(range(count), 256):
            batch = _Descriptors.decode(map(get_descriptor, indices))
            rows, mirrored = slice(indices[0], indices[-1] + 1), batch.mirror_detail()
            # Mirroring negates the antisymmetric half, so one product serves both orientations.
            halves = (batch.detail + mirrored) @ basis, (batch.detail - mirrored) @ basis
            projections[rows] = F.normalize(torch.cat(halves, 1))
            # Rotation and mirroring change only the phases of the spectrum.
            invariants[rows] = batch.spectrum[..., :_KEY_FREQUENCY_COUNT].abs().flatten(1)
            update_progress(rows.stop, count)
    # All eyes have similar mean magnitudes, so only the deviations from them identify one.
    sample = invariants[:: count // 4096 + 1].float()
    mean, deviation = sample.mean(0), sample.std(0) + 1e-6
    for block in invariants.split(_BLOCK_SIZE):
        block[:] = F.normalize((block - mean) / deviation)
    return projections, invariants


def _find_candidates(projections: Tensor, invariants: Tensor) -> Iterator[IndexPair]:
    count = len(projections)
    if count <= 2 * _MAX_CANDIDATES_PER_BLOCK:  # Too few to estimate the mean magnitudes from.
        yield from ((first, second) for second in range(count) for first in range(second))
        return
    with track_progress("Searching for duplicates") as update_progress:
        for start in range(0, count, _BLOCK_SIZE):
            rows = slice(start, start + _BLOCK_SIZE)
            symmetric, antisymmetric = projections[rows].float().chunk(2, 1)
            invariant = invariants[rows].float()
            for offset in range(start, count, _BLOCK_SIZE):
                columns = slice(offset, offset + _BLOCK_SIZE)
                other_symmetric, other_antisymmetric = projections[columns].float().T.chunk(2)
                detail_scores = (antisymmetric @ other_antisymmetric).abs_()
                for scores, threshold in (
                    (detail_scores.addmm_(symmetric, other_symmetric), _PROJECTION_THRESHOLD),
                    (invariant @ invariants[columns].float().T, _INVARIANT_THRESHOLD),
                ):
                    if offset == start:
                        scores.triu_(1)
                    for row, column in _select_top_scores(scores, threshold):
                        yield start + row, offset + column
            update_progress(count**2 - max(count - rows.stop, 0) ** 2, count**2)


def _select_top_scores(scores: Tensor, threshold: float) -> list[list[int]]:
    """Return the [row, column] of each row's highest `scores` above `threshold`."""
    rows = (scores.amax(1) > threshold).nonzero()[:, 0]
    top = scores[rows].topk(min(_MAX_CANDIDATES_PER_BLOCK, scores.shape[1]))
    pairs = torch.stack([rows[:, None].expand_as(top.indices), top.indices], 2)
    return pairs[top.values > threshold].tolist()


def _classify_pairs(first: _Descriptors, second: _Descriptors) -> Iterator[Match | None]:
    upright, mirrored = ((first.detail * d).sum(1) for d in (second.detail, second.mirror_detail()))
    detail = torch.maximum(upright, mirrored)
    shading = (first.shading * second.shading[:, :1]).sum(2).amax(1)
    is_duplicate = (detail > _DUPLICATE_THRESHOLD) | (
        (detail > _COMPRESSED_DUPLICATE_THRESHOLD) & (shading > _SAME_SHADING_THRESHOLD)
    )
    is_rotated_copy = _correlate_rotations(first, second) > _ROTATED_COPY_THRESHOLD
    is_same_eye = (detail > SAME_EYE_THRESHOLD) | is_rotated_copy
    flags = torch.stack([is_duplicate, mirrored > upright, is_same_eye], 1)
    for duplicate, is_mirrored, same_eye in flags.tolist():
        if duplicate:
            yield Match.MIRRORED_DUPLICATE if is_mirrored else Match.DUPLICATE
        else:
            yield Match.SAME_EYE if same_eye else None


def _correlate_rotations(first: _Descriptors, second: _Descriptors) -> Tensor:
    """Return each pair's highest correlation over all rotations, mirrored or not."""
    products = [(first.spectrum * s).sum(1) for s in (second.spectrum.conj(), second.spectrum)]
    correlations = torch.fft.irfft(F.pad(torch.stack(products, 1), (1, 0)), 720, norm="forward")
    return correlations.flatten(1).amax(1) / 2


@cache
def _get_polar_grid() -> Tensor:
    angles = torch.arange(_ANGLE_COUNT) * (2 * torch.pi / _ANGLE_COUNT)
    return torch.view_as_real(_RING_RADII[:, None] * torch.exp(1j * angles))[None]
