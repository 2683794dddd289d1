"""Writing a set's dataset card, from the template DATASET_CARD.md."""

from importlib import resources
from pathlib import Path

from datasets import DatasetInfo, Features, SplitDict, SplitInfo
from datasets.info import DatasetInfosDict
from huggingface_hub import DatasetCardData

from ..filters.pipeline import SOFT_LABEL_COLUMN
from ..filters.registry import FILTERS
from ..model.lineage import is_checked_for_copies, is_published
from ..storage.atomic_io import write_text
from ..storage.cards import render_card
from ..storage.manifests import CARD_FILENAME, SetManifest
from .results_file import read_results

PREVIEW_FILENAME, SCRIPT_FILENAME = "preview.png", "compare_with_real.py"
# The card while shards are still being written. Without one, `datasets` would load a partial set.
INCOMPLETE_CARD = "---\nconfigs:\n- config_name: default\n  data_files: not-finished-yet/*\n---\n"


def write_incomplete_card(directory: Path) -> None:
    """Write the card that stops `datasets` from loading an unfinished set."""
    write_text(directory / CARD_FILENAME, INCOMPLETE_CARD)


def write_card(
    directory: Path, manifest: SetManifest, shards: list[Path], features: Features
) -> None:
    """Describe the set in `directory`, and declare its `shards` and `features` to `datasets`."""
    shard_directory = shards[0].parent.relative_to(directory).as_posix()
    header, model = _build_header(manifest, shards, shard_directory, features), manifest.model
    body = render_card(
        resources.files(__package__).joinpath("DATASET_CARD.md").read_text("utf-8"),
        **dict(manifest),
        title=header.pretty_name,
        shard_directory=shard_directory,
        filters=[f for f in FILTERS if f.name in manifest.thresholds],
        has_soft_labels=SOFT_LABEL_COLUMN in features.get("json", features),
        checked_for_copies=is_checked_for_copies(manifest),
        model_is_published=model is not None and is_published(model),
        results=read_results(directory),
        script=SCRIPT_FILENAME if (directory / SCRIPT_FILENAME).exists() else None,
    )
    write_text(directory / CARD_FILENAME, f"---\n{header.to_yaml()}\n---\n\n{body}")


def _build_header(
    manifest: SetManifest, shards: list[Path], shard_directory: str, features: Features
) -> DatasetCardData:
    """Build the YAML header, with the row counts that `datasets` verifies on loading."""
    paired, graded = manifest.paired, manifest.graded
    is_icdr = manifest.classes.is_icdr
    title = (
        "Synthetic fundus photographs"
        + " with vessel masks" * paired
        + "," * (paired and graded)
        + (" graded for diabetic retinopathy" if is_icdr else " with ordinal labels") * graded
    )
    topics = ["diabetic-retinopathy"] * (graded and is_icdr) + ["retinal-vessels"] * paired
    data_files = [
        {"split": split, "path": f"{shard_directory}/{split}-*{shards[0].suffix}"}
        for split in manifest.splits
    ]
    header = DatasetCardData(
        pretty_name=title,
        license=manifest.license,
        task_categories=["image-classification"] * graded
        + ["image-segmentation"] * (paired or manifest.lesion_masks),
        tags=["synthetic", "medical", "fundus", *topics, "synthfundus"],
        configs=[{"config_name": "default", "data_files": data_files}],
    )
    splits = SplitDict()
    for split, row_count in manifest.splits.items():
        byte_count = sum(shard.stat().st_size for shard in shards if shard.name.startswith(split))
        splits.add(SplitInfo(split, num_bytes=byte_count, num_examples=row_count))
    total = sum(shard.stat().st_size for shard in shards)
    info = DatasetInfo(features=features, splits=splits, download_size=total, dataset_size=total)
    DatasetInfosDict(default=info).to_dataset_card_data(header)
    return header
