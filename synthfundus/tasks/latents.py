"""The latents that denoisers train on: cached augmented views, or a new view at every step."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..datasets.fundus_dataset import FundusDataset
from ..model.checkpoint import Checkpoint
from ..model.codecs import Codec
from ..runtime.device import DeviceContext, to_device
from ..storage.tensor_io import TensorDict, concatenate_batches
from ..transforms.acquisition import AcquisitionParameters
from ..transforms.augmentation import (
    build_rotation_matrices,
    jitter_colors,
    sample_affine_distortions,
    sample_reorientations,
    sample_rotations,
    warp_images,
    warp_points,
)
from ..transforms.batch import build_fov_masks, build_lanczos_matrix
from ..transforms.normalization import append_mask_channels

# Maps example indices (n,) to the tensors of one random view of each example.
type ViewSampler = Callable[[Tensor], TensorDict]


@dataclass(frozen=True)
class ViewEncoder:
    """Augments and encodes photographs.

    A view holds `latents` (n, channels, side, side), `fov_masks` (n, 1, side, side),
    `disc_positions` (n, 2) and, if the denoiser is conditioned on them, `transforms` (n, 2, 3).
    `dataset` may have a multiple of the recipe's resolution; it is downsampled after warping.
    """

    dataset: FundusDataset
    acquisition: AcquisitionParameters
    codec: Codec
    checkpoint: Checkpoint

    def sample_augmented(self, indices: Tensor) -> TensorDict:
        """Encode the examples at `indices` with every augmentation."""
        max_degrees = self.checkpoint.recipe.denoiser.max_rotation_degrees
        return self._encode(indices, sample_rotations(len(indices), max_degrees), augment=True)

    def sample_upright(self, indices: Tensor) -> TensorDict:
        """Encode the examples at `indices` with random mirroring only."""
        return self._encode(indices, sample_rotations(len(indices), 0), augment=False)

    def encode_dataset(self, view_index: int) -> TensorDict:
        """Encode every example. Odd views are mirrored, and views from 2 on are augmented."""
        recipe, count, augment = self.checkpoint.recipe, len(self.dataset), view_index > 1
        max_degrees = recipe.denoiser.max_rotation_degrees if augment else 0
        degrees = (2 * torch.rand(count) - 1) * max_degrees
        transforms = build_rotation_matrices(degrees, torch.full((count,), view_index % 2))
        batches = torch.arange(count).split(recipe.batch_size)
        views = (self._encode(indices, transforms[indices], augment) for indices in batches)
        return concatenate_batches([{name: x.cpu() for name, x in view.items()} for view in views])

    @torch.no_grad()
    def _encode(self, indices: Tensor, transforms: Tensor, augment: bool) -> TensorDict:
        recipe, normalization = self.checkpoint.recipe, self.checkpoint.normalization
        config, device_context = recipe.denoiser, self.checkpoint.device_context
        view: TensorDict = {}
        if config.reorientation_probability or config.affine_probability:
            rotations = sample_reorientations(
                len(indices), augment * config.reorientation_probability
            )
            view["transforms"] = sample_affine_distortions(
                rotations, augment * config.affine_probability
            )
            transforms = transforms @ view["transforms"]
        images = self.dataset.get_batch(indices, device_context.device)
        jittered = jitter_colors(images, config.color_jitter if augment else 0)
        channels = append_mask_channels(normalization.normalize(jittered)[0], images)
        warped = normalization.warp(channels, transforms, "bicubic" if augment else "nearest")
        if images.resolution != recipe.size:
            weights = build_lanczos_matrix(images.resolution, recipe.size, warped.device)
            masks = F.avg_pool2d(warped, images.resolution // recipe.size)[:, 3:]
            warped = torch.cat([weights @ warped[:, :3] @ weights.T, masks], 1)
        fov_masks = build_fov_masks(images.apertures, recipe.size, warped.device)
        fov_masks = warp_images(fov_masks, transforms, "nearest", "zeros")
        with device_context.autocast():
            latents = self.codec.encode(warped, sample_posterior=True)
        return view | {
            "latents": latents.half(),
            "fov_masks": F.avg_pool2d(fov_masks, recipe.latent_factor).half(),
            "disc_positions": warp_points(self.acquisition.disc_positions[indices], transforms),
        }


def build_cached_sampler(views: list[TensorDict], device_context: DeviceContext) -> ViewSampler:
    """Return a sampler that picks one of `views` at random for each example index.

    Views that fit are kept on the GPU, because gathering a batch on the host costs half a step.
    """
    device, device_views = device_context.device, None
    if device_context.can_cache_on_gpu(sum(x.nbytes for view in views for x in view.values())):
        device_views = {
            name: torch.stack([view[name].to(device) for view in views]) for name in views[0]
        }

    def sample_views(indices: Tensor) -> TensorDict:
        view_indices = torch.randint(len(views), indices.shape)
        if device_views:
            positions = to_device(torch.stack([view_indices, indices]), device).unbind()
            return {name: values[positions] for name, values in device_views.items()}
        pairs = list(zip(view_indices.tolist(), indices.tolist(), strict=True))
        return {
            name: torch.stack([views[view_index][name][index] for view_index, index in pairs])
            for name in views[0]
        }

    return sample_views
