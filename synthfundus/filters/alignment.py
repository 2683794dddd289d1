"""Finding an eye in a descriptor index after it was shifted, zoomed or rotated.

Blurred vessel maps, which tolerate a few per cent of each, shortlist index rows and similarity
transforms. Gauss-Newton steps (Lucas and Kanade, 1981) then register each shortlisted pair, which
is scored by the correlation of its fine detail. Lengths are in field-of-view radii.
"""

from functools import cache
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.device import get_chunk_size
from ..transforms.descriptors import (
    GRID_SIZE,
    WINDOW_HALF_EXTENT,
    build_window_points,
)

_COARSE_GRID_SIZE = 19
_SHORTLIST_LENGTH = 5
_SHIFTS = (-0.18, -0.12, -0.06, 0, 0.06, 0.12, 0.18)
# The zooms cover those of `denoiser.affine_probability`.
_ZOOMS, _ROTATION_DEGREES = (0.85, 0.92, 1, 1.08, 1.17), (-8, 0, 8)
_VESSEL_SIGMA, _BACKGROUND_SIGMA = 0.03, 0.09
# The blur of each Gauss-Newton step, coarse to fine.
_STEP_SIGMAS = (0.03, 0.03, 0.03, 0.015, 0.015, 0.0, 0.0)
_RIM_PIXELS = 7


def prepare_queries(pixels: Tensor, detail_maps: Tensor) -> Tensor:
    """Return the input of `AlignedSearch`, which serves every block of an index.

    Args:
        pixels: uint8 images (batch, height, width, 3).
        detail_maps: Their `compute_detail_maps` (batch, 1, h, w).

    Returns:
        (batch, 2, 2, h, w): unmirrored and mirrored, the detail and a mask that excludes the rim.
    """
    is_dark = (pixels[..., 0] | pixels[..., 1] | pixels[..., 2])[:, None] == 0
    dark_fraction = F.adaptive_avg_pool2d(is_dark.float(), detail_maps.shape[-1])
    for window, padding in (
        ((1, _RIM_PIXELS), (0, _RIM_PIXELS // 2)),
        ((_RIM_PIXELS, 1), (_RIM_PIXELS // 2, 0)),
    ):
        dark_fraction = F.max_pool2d(dark_fraction, window, 1, padding)
    valid = (dark_fraction < 0.5).float()
    queries = torch.cat([detail_maps * valid, valid], 1)
    return torch.stack([queries, queries.flip(3)], 1)


class AlignedSearch:
    """Searches `descriptors` (rows, DESCRIPTOR_LENGTH) by registering each query to them."""

    def __init__(self, descriptors: Tensor) -> None:
        self._templates = descriptors.view(-1, 1, GRID_SIZE, GRID_SIZE)
        vessels = _enhance_vessels(self._templates.float(), WINDOW_HALF_EXTENT)
        coarse = F.interpolate(vessels, _COARSE_GRID_SIZE, mode="bilinear", align_corners=True)
        self._coarse_templates = _standardize(coarse.flatten(1)).to(descriptors.dtype)

    def __call__(self, queries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Search for the output of `prepare_queries`.

        Returns:
            Each image's best correlation, its index row, and whether it is mirrored. All (batch,).
        """
        detail = queries[:, :, :1]
        shortlists = [*map(self._build_shortlist, detail.split(get_chunk_size(detail.device)))]
        rows, mirrored, transforms = map(torch.cat, zip(*shortlists, strict=True))
        image_indices = torch.arange(len(rows), device=rows.device)[:, None]
        queries = queries[image_indices, mirrored].flatten(0, 1)
        templates = self._templates[rows.flatten()].float()
        correlations = _register_and_correlate(queries, templates, transforms.flatten(0, 1))
        scores, best = correlations.view_as(rows).max(1, keepdim=True)
        return scores[:, 0], rows.gather(1, best)[:, 0], mirrored.gather(1, best)[:, 0] > 0

    def _build_shortlist(self, detail: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return rows, mirror flags and transforms for maps (batch, 2 mirrorings, 1, h, w)."""
        transforms, templates = _list_transforms(detail.device), self._coarse_templates
        indices = _get_window_indices(detail.shape[-1], detail.device)
        vessels = _enhance_vessels(detail.flatten(0, 1), (1, 1)).flatten(1).to(templates.dtype)
        windows = vessels.gather(1, indices.flatten().expand(len(vessels), -1))
        windows = F.normalize(windows.view(len(detail), 2 * len(transforms), -1), dim=2)
        scores = windows @ templates.T
        rows = scores.amax(1).topk(min(_SHORTLIST_LENGTH, len(templates))).indices
        best = scores.gather(2, rows[:, None].expand(-1, scores.shape[1], -1)).argmax(1)
        return rows, best // len(transforms), transforms[best % len(transforms)]


def _register_and_correlate(queries: Tensor, templates: Tensor, transforms: Tensor) -> Tensor:
    """Register each query (detail and validity channels) to its template, and correlate them."""
    points = build_window_points(GRID_SIZE, transforms.device)
    scale, shift = transforms[..., None].unbind(1)
    spacing = [2 * extent / (GRID_SIZE - 1) for extent in WINDOW_HALF_EXTENT[::-1]]

    def warp_queries() -> Tensor:
        grid = torch.view_as_real(scale * points + shift).view(-1, GRID_SIZE, GRID_SIZE, 2)
        return F.grid_sample(queries, grid, align_corners=False)

    for sigma in _STEP_SIGMAS:
        moving, valid = warp_queries().split(1, 1)
        moving, fixed = (_blur(x, sigma, WINDOW_HALF_EXTENT) for x in (moving, templates * valid))
        moving, fixed = (_standardize(x.flatten(1)).view_as(x) for x in (moving, fixed))
        gradient_y, gradient_x = torch.gradient((moving + fixed) / 2, spacing=spacing, dim=(2, 3))
        gradient = torch.complex(gradient_x, gradient_y).flatten(1)
        jacobian = torch.view_as_real(torch.stack([gradient * points.conj(), gradient], 2))
        jacobian = jacobian.flatten(2)
        hessian = jacobian.mT @ jacobian + 1e-3 * torch.eye(4, device=transforms.device)
        residual = jacobian.mT @ (fixed - moving).flatten(1)[..., None]
        # `solve` would synchronize with the host to check for singularity, which damping prevents.
        step = torch.linalg.solve_ex(hessian, residual).result
        step = torch.view_as_complex(step.reshape(-1, 2, 1, 2).contiguous())
        scale, shift = scale * (1 + step[:, 0]), shift + scale * step[:, 1]
    moving, valid = warp_queries().flatten(2).unbind(1)
    correlations = (_standardize(moving) * _standardize(templates.flatten(1) * valid)).sum(1)
    # A small overlap would match by chance.
    return correlations * (valid.mean(1) > 0.5)


def _enhance_vessels(detail: Tensor, half_extent: tuple[float, float]) -> Tensor:
    """Band-pass filter, which removes the broad structure that all eyes share."""
    return _blur(detail, _VESSEL_SIGMA, half_extent) - _blur(detail, _BACKGROUND_SIGMA, half_extent)


def _blur(maps: Tensor, sigma: float, half_extent: tuple[float, float]) -> Tensor:
    if not sigma:
        return maps
    blur_x, blur_y = (_get_blur_matrix(sigma / e, maps.shape[-1], maps.device) for e in half_extent)
    return blur_y @ maps @ blur_x.T


def _standardize(rows: Tensor) -> Tensor:
    return F.normalize(rows - rows.mean(1, keepdim=True), dim=1)


@cache
def _get_blur_matrix(sigma: float, resolution: int, device: torch.device) -> Tensor:
    positions = torch.linspace(-1, 1, resolution, device=device)
    weights = (-0.5 * ((positions - positions[:, None]) / sigma).square()).exp()
    return F.normalize(weights * (weights > 1e-4), p=1, dim=1)


@cache
def _list_transforms(device: torch.device) -> Tensor:
    """Complex scales and shifts (count, 2): small rotations at any shift, and any when centred."""
    centered = ((1, degrees, 0, 0) for degrees in range(0, 360, 6))
    grid = torch.tensor([*product(_ZOOMS, _ROTATION_DEGREES, _SHIFTS, _SHIFTS), *centered])
    zoom, degrees, x, y = grid.T
    return torch.stack([torch.polar(zoom, degrees.deg2rad()), torch.complex(x, y)], 1).to(device)


@cache
def _get_window_indices(resolution: int, device: torch.device) -> Tensor:
    """For each transform, the indices into a flattened map that lie under the coarse grid."""
    scale, shift = _list_transforms(device)[..., None].unbind(1)
    points = torch.view_as_real(scale * build_window_points(_COARSE_GRID_SIZE, device) + shift)
    x, y = ((points + 1) * resolution / 2).long().clamp(0, resolution - 1).unbind(2)
    return y * resolution + x
