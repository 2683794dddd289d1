"""Lineage: what sets and fine-tuned models record about a model, and queries on those records."""

from itertools import dropwhile

from ..storage.manifests import (
    FilterModelLineage,
    ModelLineage,
    ModelManifest,
    ModelReference,
    ParentModel,
    SetManifest,
)

# The files that hold the descriptors of a model's training images and masks.
COPY_INDEX, MASK_INDEX = "copy_index", "mask_index"


def extract_lineage(manifest: ModelManifest) -> ModelLineage:
    """Return the part of a model's manifest that a generated set records."""
    fields = {name: value for name, value in manifest if name in ModelLineage.model_fields}
    return ModelLineage(**fields)


def extract_filter_lineage(
    manifest: ModelManifest, thresholds: dict[str, float]
) -> FilterModelLineage:
    """Return the part of a model's manifest that a set records when that model filters it."""
    return FilterModelLineage(**dict(extract_lineage(manifest)), thresholds=thresholds)


def list_child_parents(base: ModelLineage) -> list[ParentModel]:
    """Return the `parents` of a model that is fine-tuned from `base`, nearest first."""
    parent = ParentModel(
        name=base.recipe.name, license=base.license, files=base.files, data=base.data
    )
    return [parent, *base.parents]


def list_ancestry(model: ModelLineage) -> list[ModelLineage | ParentModel]:
    """Return `model` followed by its parents, nearest first."""
    return [model, *model.parents]


def get_inherited_license(model: ModelLineage) -> str | None:
    """Return the licence of `model`, or else that of its nearest licensed parent."""
    return next((ancestor.license for ancestor in list_ancestry(model) if ancestor.license), None)


def get_grader_checksums(model: ModelReference) -> list[str]:
    """Return the checksum of the model's grader, or an empty list if it has none."""
    return [checksum for name, checksum in model.files.items() if name == "grader.safetensors"]


def is_published(model: ModelReference) -> bool:
    """Return whether `publish` exported `model`, which removes its copy index."""
    return f"{COPY_INDEX}.safetensors" not in model.files


def list_unindexed_models(model: ModelLineage) -> list[ModelLineage | ParentModel]:
    """Return the models in the ancestry whose training images the copy index does not cover.

    A fine-tuned model inherits its parent's index, unless the parent was published without one.
    """
    return list(dropwhile(lambda ancestor: not is_published(ancestor), list_ancestry(model)))


def list_unsearched_models(manifest: SetManifest) -> list[ModelLineage | ParentModel]:
    """Return the generator's ancestors whose training images a set was never searched for."""
    unindexed_models = list_unindexed_models(manifest.model) if manifest.model else []
    return [m for m in unindexed_models if m.data.checksum not in manifest.searched_data]


def is_checked_for_copies(manifest: SetManifest) -> bool:
    """Return whether a set was searched for copies of its generator's training images."""
    if manifest.model is None:  # Another generator has no lineage to verify `--real` against.
        return manifest.checked_against is not None
    return not list_unsearched_models(manifest)
