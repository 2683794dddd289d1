"""Helpers for tests that generate or filter sets."""

import shutil
from pathlib import Path

from synthfundus.storage.manifests import ModelManifest, SetManifest
from synthfundus.storage.outputs import read_manifest, write_manifest
from synthfundus.storage.shards import get_shard_paths, read_samples


def read_set_samples(result, schema=SetManifest):
    directory = Path(result["path"])
    return list(read_samples(get_shard_paths(directory, read_manifest(directory, schema))))


def read_card(result):
    """Return the card with its whitespace collapsed."""
    return " ".join(Path(result["path"], "README.md").read_text().split())


def copy_with_thresholds(model, directory, **thresholds):
    """Copy `model`, with filters that pass everything except for the given `thresholds`."""
    shutil.copytree(model, directory)
    manifest = read_manifest(directory, ModelManifest)
    thresholds = dict.fromkeys(manifest.thresholds, 1e9) | thresholds
    write_manifest(directory, manifest.model_copy(update={"thresholds": thresholds}))
    return directory
