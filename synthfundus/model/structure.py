"""Structure embeddings, which condition the denoiser on the anatomy of one real eye."""

import torch
from torch import Tensor, nn

from ..transforms.batch import ImageBatch
from .checkpoint import Checkpoint


@torch.no_grad()
def encode_structure(checkpoint: Checkpoint, images: ImageBatch, encoder: nn.Module) -> Tensor:
    """Return the structure embeddings (batch, width) of `images`."""
    normalized, _ = checkpoint.normalization.normalize(images)
    with checkpoint.device_context.autocast():
        return encoder(normalized)[0]
