"""The feature network for FID and KID, and low-level image statistics."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..networks.backbones import build_feature_extractor
from ..networks.layers import to_channels_last
from ..runtime.device import DeviceContext
from ..runtime.extractor_names import UNTRAINED
from ..runtime.seeding import fork_seeded_rng
from ..storage.tensor_io import TensorDict
from ..transforms.batch import ImageBatch

_PROBE_STAGE_COUNT = 4
_SHARPNESS_RESOLUTION = 128


class FeatureExtractor:
    """A frozen timm backbone. It runs in fp32, so that metrics do not depend on the machine.

    Args:
        name: A timm model name, or `untrained` for a randomly initialised ResNet-10.
        device_context: The device to run on. Its dtype is ignored.

    Raises:
        UserError: If the model is unknown or its weights cannot be downloaded.
    """

    def __init__(self, name: str, device_context: DeviceContext) -> None:
        self.name, self.device_context = name, device_context
        self.batch_size = 128 if device_context.is_cuda else 16
        remedy = f"connect to the Hugging Face Hub once, or pass --extractor {UNTRAINED}"
        pretrained = name != UNTRAINED
        with fork_seeded_rng(UNTRAINED):
            network = build_feature_extractor(
                name if pretrained else "resnet10t", None, pretrained, remedy
            )
        self.network = device_context.prepare_for_inference(network)
        config: dict = network.pretrained_cfg  # type: ignore[assignment]
        self._input_resolution = config["input_size"][-1] if pretrained else None
        self._mean, self._std = (
            255 * torch.tensor(config[key], device=device_context.device)[:, None, None]
            for key in ("mean", "std")
        )

    @torch.no_grad()
    def __call__(self, images: ImageBatch) -> TensorDict:
        """Extract features from a batch of N images.

        Returns:
            CPU tensors: `features` (N, D) for FID and KID, `probe_features` (N, P) from the
            intermediate stages, `mean_colors` (N, 3), `sharpness` (N,) and `contrast` (N,).
        """
        # Resizing and scaling are several times faster in NCHW than in channels-last layout.
        resized = channels = images.pixels.permute(0, 3, 1, 2).contiguous().float()
        if self._input_resolution:
            # Antialiased and not rounded, as in clean-fid (Parmar et al., 2022).
            resized = F.interpolate(
                channels, self._input_resolution, mode="bicubic", antialias=True
            )
        with (
            torch.autocast(self.device_context.device.type, enabled=False),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            feature_maps = self.network(
                to_channels_last(resized.clamp(0, 255).sub_(self._mean).div_(self._std))
            )
        green = channels[:, 1:2]
        extracted = {
            "features": feature_maps[-1].mean((2, 3)),
            "probe_features": _pool_centers(feature_maps[-_PROBE_STAGE_COUNT:-1]),
            "mean_colors": channels.sum((2, 3)) / images.get_fov_masks().sum((2, 3)),
            "sharpness": _measure_sharpness(green),
            "contrast": _crop_center(green, 0.6).std((1, 2, 3)),
        }
        return {name: values.cpu() for name, values in extracted.items()}


def stack_haze_features(extracted: TensorDict) -> Tensor:
    """Return sharpness, brightness and contrast (N, 3) from a `FeatureExtractor`'s output."""
    brightness = extracted["mean_colors"].mean(1)
    return torch.stack([extracted["sharpness"], brightness, extracted["contrast"]], 1)


def _pool_centers(feature_maps: Sequence[Tensor]) -> Tensor:
    """Average- and max-pool the centre of each map, which excludes the field-of-view border."""
    centers = [to_channels_last(_crop_center(stage, 0.7)) for stage in feature_maps]
    # Pooling layers, because `amax` is over ten times slower in channels-last layout.
    pooled = [
        pool(center, center.shape[2:]).flatten(1)
        for center in centers
        for pool in (F.avg_pool2d, F.max_pool2d)
    ]
    return torch.cat(pooled, 1).half()


def _measure_sharpness(green: Tensor) -> Tensor:
    """Return the contrast-invariant ratio of high-pass energy at full and quarter resolution."""

    def measure_high_pass(resolution: int) -> Tensor:
        center = _crop_center(F.adaptive_avg_pool2d(green, resolution), 0.6)
        return (center[..., 1:-1, 1:-1] - F.avg_pool2d(center, 3, 1)).abs().mean((1, 2, 3))

    resolution = min(green.shape[-1], _SHARPNESS_RESOLUTION)
    return measure_high_pass(resolution) / (measure_high_pass(resolution // 4) + 1e-3)


def _crop_center(maps: Tensor, fraction: float) -> Tensor:
    margin = int(maps.shape[-1] * (1 - fraction) / 2)
    return maps[..., margin : maps.shape[-2] - margin, margin : maps.shape[-1] - margin]
