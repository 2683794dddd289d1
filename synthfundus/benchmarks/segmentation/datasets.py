"""The real photographs of the segmentation benchmarks."""

from collections import defaultdict
from dataclasses import replace
from itertools import batched, filterfalse, islice

from ...datasets.images import DecodedImage, collate_images, decode_samples
from ...datasets.prepared import PreparedDataset
from ...filters.copy_search import CopySearch, render_vessel_masks
from ...ingest.deduplication import SAME_EYE_THRESHOLD
from ...model.checkpoint import Checkpoint
from ...model.lineage import COPY_INDEX, MASK_INDEX
from ...runtime.errors import UserError
from ...storage.shards import get_shard_paths, read_samples
from .target import SegmentationTarget

ImagesBySource = dict[str, list[DecodedImage]]


def read_annotated_images(
    dataset: PreparedDataset, target: SegmentationTarget, resolution: int, *splits: str
) -> ImagesBySource:
    """Decode the images of `splits` that have a mask of `target`, sorted by source name."""
    samples = read_samples(get_shard_paths(dataset.path, dataset.manifest, *splits))
    images_by_source = defaultdict(list)
    for image in decode_samples(filter(target.is_annotated, samples), resolution):
        images_by_source[image.columns["source"]].append(image)
    return dict(sorted(images_by_source.items()))


def read_unannotated_images(
    dataset: PreparedDataset, target: SegmentationTarget, resolution: int, max_count: int
) -> list[DecodedImage]:
    """Decode training images without a mask of `target`, each with its `label` column.

    They are a random sample, because `prepare` shuffles rows.
    """
    samples = read_samples(get_shard_paths(dataset.path, dataset.manifest, "train"))
    selected = islice(filterfalse(target.is_annotated, samples), max_count)
    labelled = (replace(x, columns={**x.columns, "label": x.label}) for x in selected)
    return list(decode_samples(labelled, resolution))


def check_test_leakage(checkpoint: Checkpoint, test_images: ImagesBySource) -> None:
    """Raise `UserError` if a test image or its vessel mask is in the model's copy indexes."""
    for index_name in (COPY_INDEX, MASK_INDEX):
        if not (index := checkpoint.load_descriptors(index_name)):
            continue
        search = CopySearch(index, 0, checkpoint.device_context, aligned=False)
        is_mask_index = index_name == MASK_INDEX
        images = (image for source in test_images.values() for image in source)
        images = (x for x in images if x.vessel_mask is not None or not is_mask_index)
        for chunk in batched(images, checkpoint.recipe.batch_size):
            batch = collate_images(chunk, checkpoint.device_context.device)
            queries = render_vessel_masks(batch) if is_mask_index else batch
            similarities = search(queries.pixels).similarities
            if similarities.max() > SAME_EYE_THRESHOLD:
                columns = chunk[int(similarities.argmax())].columns
                raise UserError(
                    f"{checkpoint.path} was trained on the test image {columns['file']} of "
                    f"{columns['source']}; train it on the benchmark's own prepared data."
                )
