"""The `counterfactual` command."""

from pathlib import Path
from typing import TypedDict

import torch

from ..evaluation.counterfactual import (
    find_missed_grades,
    generate_counterfactuals,
    write_counterfactuals,
)
from ..generation.reference_images import register_counterfactual_sources
from ..ingest.preprocessing import load_photograph
from ..ingest.records import Rejection
from ..model.checkpoint import Checkpoint, read_model
from ..model.lookup import resolve_model
from ..runtime.device import select_device, translate_out_of_memory
from ..runtime.device_choice import apply_device_argument
from ..runtime.errors import UserError
from ..runtime.paths import PathLike
from ..storage.checksums import compute_checksum, compute_fingerprint
from ..storage.manifests import CounterfactualManifest
from ..storage.outputs import finalize_output, lock_output_directory, read_manifest, verify_files
from ..storage.workspace import Workspace
from ..transforms.fov import crop_to_fov


class CounterfactualResult(TypedDict):
    """The output files, the source's `stage`, and the grader's scores for source and edits."""

    path: str
    files: list[str]
    stage: float
    structure: bool
    source_score: float
    scores: list[float]
    missed_grades: list[int]


@apply_device_argument
@translate_out_of_memory("use a smaller model")
def counterfactual(
    image: PathLike,
    *,
    model: PathLike | None = None,
    stage: str | float | None = None,
    guidance: float | None = None,
    start: float | None = None,
    seed: int = 0,
    device: str | None = None,
    out: PathLike | None = None,
    workspace: PathLike | None = None,
) -> CounterfactualResult:
    """Edit one real photograph to every grade, and write the edits with difference maps.

    Args:
        image: A colour fundus photograph.
        model: A model directory, name or Hub id. Default: the latest model, else the starter.
        stage: The photograph's grade. Default: the grader's prediction.
        guidance: Edit the whole image, not only its lesions, at this guidance scale.
        start: Edit the whole image, starting at this noise level from 0 to 1.
        seed: The noise seed.
        device: "auto", "cpu", "cuda" or "cuda:N". By default CUDA if there is a GPU.
        out: The output directory. Default: one in the workspace.
        workspace: The workspace directory.

    Returns:
        The output `path` and `files`, the `scores` that the model's grader gives the edits, and
        the `missed_grades`, whose edits score nearer to another grade.

    Raises:
        UserError: If `image` is not a fundus photograph, or the model has no grades.
    """
    image_path = Path(image).expanduser()
    if not image_path.is_file():
        raise UserError(f"There is no image file at {image_path}; pass one photograph.")
    store = Workspace(workspace)
    model_directory = resolve_model(store, model)
    recipe, model_manifest = read_model(model_directory)
    recipe.check_severities(recipe.classes.grades)
    severity = None if stage is None else recipe.classes.parse_stage(stage)
    recipe = recipe.with_options({"editing.guidance": guidance, "editing.start": start})
    if guidance is not None or start is not None:
        recipe = recipe.with_overrides({"editing.inpaint": False})
    if guidance is not None:
        recipe = recipe.with_overrides({"editing.max_latent_change": None})
    loaded = load_photograph(image_path, recipe.size)
    if isinstance(loaded, Rejection):
        reason = loaded.reason.replace("_", " ")
        raise UserError(f"{image_path} is unusable ({reason}); pass a colour fundus photograph.")
    photograph, fov = loaded
    checkpoint = Checkpoint(model_directory, recipe, select_device(recipe.precision))

    editing = recipe.editing.model_dump(mode="json")
    inputs = [compute_checksum(image_path), model_manifest.files, severity, seed, editing]
    fingerprint = compute_fingerprint(inputs)
    name = f"{image_path.stem[:100]}-{fingerprint[:8]}"
    directory = store.get_output_directory("counterfactual", name, out)
    with lock_output_directory(directory, "counterfactual", fingerprint) as header:
        if header.complete:
            manifest = read_manifest(directory, CounterfactualManifest)
            verify_files(directory, manifest)
        else:
            pixels = crop_to_fov(photograph, fov, recipe.size)
            result = generate_counterfactuals(checkpoint, pixels, fov.aperture, severity, seed)
            real_eyes = torch.cat([result.source[None], result.edits])
            register_counterfactual_sources(store, fingerprint[:16], real_eyes)
            manifest = CounterfactualManifest(
                settings={"stage": severity, "seed": seed, "editing": editing},
                stage=result.source_severity,
                structure=result.used_structure,
                source_score=result.source_score,
                scores=result.scores,
            )
            paths = write_counterfactuals(directory, result, recipe.classes)
            manifest = finalize_output(directory, header, paths, manifest)
    return {
        "path": str(directory),
        "files": list(manifest.files),
        "stage": manifest.stage,
        "structure": manifest.structure,
        "source_score": manifest.source_score,
        "scores": manifest.scores,
        "missed_grades": find_missed_grades(manifest.scores),
    }
