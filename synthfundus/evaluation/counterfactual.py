"""Counterfactuals: one real eye edited to every grade, with difference maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from ..filters.grader_inference import GraderInference
from ..ingest.image_io import COUNTERFACTUAL_PNG_KEY
from ..model.checkpoint import Checkpoint
from ..model.components import load_grader, load_structure_encoder
from ..model.editing import edit_severity
from ..model.generator import ImageGenerator
from ..model.lesion_editing import edit_lesions
from ..model.mask_prediction import attach_predicted_masks
from ..model.structure import encode_structure
from ..runtime.grades import LabelScale, round_to_grade
from ..runtime.seeding import derive_seed
from ..storage.atomic_io import write_atomically
from ..storage.contact_sheets import render_contact_sheet
from ..transforms.batch import ImageBatch
from ..transforms.fov import Aperture

# The intensity change at which a difference map saturates. It is fixed so that maps are comparable.
_SATURATION_LEVEL = 32
_DARKER_COLOR, _BRIGHTER_COLOR = np.array([60, 160, 255]), np.array([255, 210, 40])
_WARNING_COLOR = 255, 0, 0


@dataclass(frozen=True)
class Counterfactuals:
    """One photograph and its edits.

    Attributes:
        source: The cropped photograph (H, W, 3), uint8.
        edits: One image per grade (G, H, W, 3), uint8.
        source_severity: The severity that the photograph was assumed to have.
        source_score: The grader's score for the photograph.
        scores: The grader's score for each edit.
        used_structure: Whether a structure encoder conditioned the edits.
    """

    source: Tensor
    edits: Tensor
    source_severity: float
    source_score: float
    scores: list[float]
    used_structure: bool


def generate_counterfactuals(
    checkpoint: Checkpoint,
    pixels: np.ndarray,
    aperture: Aperture,
    source_severity: float | None,
    seed: int,
) -> Counterfactuals:
    """Edit a photograph to every grade.

    Args:
        checkpoint: The model.
        pixels: The photograph (H, W, 3), cropped to its field of view at the model's resolution.
        aperture: Its aperture.
        source_severity: Its grade; None uses the grader's prediction.
        seed: The noise seed.
    """
    recipe, context = checkpoint.recipe, checkpoint.device_context
    apertures = torch.tensor([aperture], dtype=torch.float64)
    image = ImageBatch(torch.from_numpy(pixels)[None].to(context.device), apertures)
    image = attach_predicted_masks(checkpoint, image)
    grader = GraderInference(load_grader(checkpoint), checkpoint.normalization, context)
    source_score = float(grader(image).grades)
    if source_severity is None:
        source_severity = round_to_grade(source_score)
    structure = None
    if recipe.denoiser.structure:
        structure = encode_structure(checkpoint, image, load_structure_encoder(checkpoint))
    noise_seed = derive_seed("counterfactual", seed)
    if recipe.editing.inpaint and recipe.can_inpaint and recipe.has_lesions and structure is None:
        generator = ImageGenerator.for_synthetic_set(checkpoint)
        edits = edit_lesions(generator, image, source_severity, noise_seed)
    else:
        generator, grades = ImageGenerator.from_checkpoint(checkpoint), recipe.classes.grades
        edits = edit_severity(generator, image, source_severity, grades, structure, noise_seed)
    return Counterfactuals(
        source=image.pixels[0].cpu(),
        edits=edits.pixels.cpu(),
        source_severity=source_severity,
        source_score=round(source_score, 3),
        scores=[round(score, 3) for score in grader(edits).grades.tolist()],
        used_structure=structure is not None,
    )


def find_missed_grades(scores: Sequence[float]) -> list[int]:
    """Return the grades whose edit, by its entry in `scores`, is nearer to another grade."""
    return [grade for grade, score in enumerate(scores) if round_to_grade(score) != grade]


def render_difference_map(edited: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Colour the mean RGB change of two (H, W, 3) images: blue if darker, yellow if brighter."""
    change = (edited.astype(float) - source).mean(2, keepdims=True) / _SATURATION_LEVEL
    colors = np.where(change < 0, _DARKER_COLOR, _BRIGHTER_COLOR)
    return (np.abs(change).clip(max=1) * colors).astype(np.uint8)


def write_counterfactuals(
    directory: Path, counterfactuals: Counterfactuals, classes: LabelScale
) -> list[Path]:
    """Write the source, edits, difference maps and contact sheet, and return their paths.

    Each PNG file has a text chunk by which `filter` recognises it as showing a real eye. On the
    sheet, an edit that missed its grade has a red border and a caption that says so.
    """
    source, edits = counterfactuals.source.numpy(), list(counterfactuals.edits.numpy())
    differences = [render_difference_map(edited, source) for edited in edits]
    captions, tiles = [f"{grade} {name}" for grade, name in enumerate(classes)], list(edits)
    for grade in find_missed_grades(counterfactuals.scores):
        captions[grade] = f"MISSED (graded {counterfactuals.scores[grade]:.2f}): {captions[grade]}"
        tiles[grade] = _add_warning_border(tiles[grade])
    sheet_rows = {
        ("source", *captions): [source, *tiles],
        ("change: blue darker, yellow brighter",): [0 * source, *differences],
    }
    images = {
        "source.png": Image.fromarray(source),
        **{f"grade_{grade}.png": Image.fromarray(edits[grade]) for grade in classes.grades},
        **{
            f"difference_{grade}.png": Image.fromarray(differences[grade])
            for grade in classes.grades
        },
        "sheet.png": render_contact_sheet(sheet_rows, max(len(source), 256)),
    }
    metadata = PngInfo()
    metadata.add_text(COUNTERFACTUAL_PNG_KEY, "This shows a real person's eye.")
    for name, image in images.items():
        with write_atomically(directory / name) as temporary_path:
            image.save(temporary_path, "PNG", pnginfo=metadata)
    return [directory / name for name in images]


def _add_warning_border(pixels: np.ndarray) -> np.ndarray:
    width = max(len(pixels) // 64, 1)
    bordered = np.full_like(pixels, _WARNING_COLOR)
    bordered[width:-width, width:-width] = pixels[width:-width, width:-width]
    return bordered
