"""The model card, rendered from MODEL_CARD.md."""

from importlib import resources
from pathlib import Path

from huggingface_hub import ModelCardData

from ..storage.atomic_io import write_text
from ..storage.cards import render_card
from ..storage.manifests import CARD_FILENAME, ManifestHeader, ModelManifest
from ..storage.outputs import finalize_output
from ..storage.recipe_files import RECIPE_FILENAME
from .lineage import COPY_INDEX


def finalize_model(
    directory: Path, header: ManifestHeader, manifest: ModelManifest
) -> ModelManifest:
    """Write the card of the model in `directory`, and mark it as complete.

    Returns:
        The stored manifest: `manifest` with the fields of `header` and the files' checksums.
    """
    paths = [directory / RECIPE_FILENAME, *directory.glob("*.safetensors")]
    metadata = ModelCardData(
        license=manifest.license,
        library_name="synthfundus",
        tags=["diffusion", "medical", "fundus"],
    )
    template = resources.files(__package__).joinpath("MODEL_CARD.md").read_text("utf-8")
    is_published = all(path.stem != COPY_INDEX for path in paths)
    body = render_card(
        template,
        is_published=is_published,
        classes=manifest.recipe.classes,
        **manifest.model_dump(mode="json"),
    )
    write_text(directory / CARD_FILENAME, f"---\n{metadata.to_yaml()}\n---\n\n{body}")
    return finalize_output(directory, header, paths, manifest)
