"""The bundled starter model, and recognition of the starters of earlier releases."""

from pathlib import Path

from .checksums import compute_fingerprint
from .manifests import ModelManifest, ModelReference
from .outputs import read_manifest

STARTER_DIRECTORY = Path(__file__).resolve().parent.parent / "starter"

# The fingerprint of the manifest's `files` for every released starter. Sets and fine-tuned models
# that derive from them must stay publishable after the bundled model is replaced.
_RELEASED_STARTERS = {"e586ea792935e3ab57af51cc8701350165c0807e610e23f78438a7b76b5656ce"}


def read_starter_manifest() -> ModelManifest:
    """Read the manifest of the bundled model."""
    return read_manifest(STARTER_DIRECTORY, ModelManifest)


def is_starter(model: ModelReference) -> bool:
    """Return whether `model` is the bundled model of this release or of an earlier one."""
    return (
        compute_fingerprint(model.files) in _RELEASED_STARTERS
        or model.files == read_starter_manifest().files
    )
