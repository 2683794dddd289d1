import torch

from synthfundus.features.extractor import FeatureExtractor
from synthfundus.runtime.device import DeviceContext
from synthfundus.transforms.batch import ImageBatch


def test_features_are_fp32_in_any_precision_context():
    cpu, generator = torch.device("cpu"), torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8, generator=generator)
    images = ImageBatch(pixels, torch.ones(2, 4, dtype=torch.float64))
    expected = FeatureExtractor("untrained", DeviceContext(cpu, torch.float32))(images)
    extractor, tf32_flags = FeatureExtractor("untrained", DeviceContext(cpu, torch.bfloat16)), []
    extractor.network.register_forward_hook(
        lambda *_: tf32_flags.append(torch.backends.cudnn.allow_tf32)
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(extractor(images)["features"], expected["features"])
    assert tf32_flags == [False]
