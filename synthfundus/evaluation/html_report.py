"""Rendering of an evaluation report as a self-contained HTML file."""

import base64
import io
from importlib import resources
from pathlib import Path

import numpy as np
from jinja2 import Environment, StrictUndefined
from PIL import Image

from ..datasets.images import DecodedImage
from ..features.comparison import METRIC_TITLES, MIN_SAMPLE_SIZES, list_measured_metrics
from ..features.reference import ReferenceDataset
from ..storage.atomic_io import write_text
from ..storage.contact_sheets import overlay_lesion_mask, overlay_vessel_mask
from ..storage.png import decode_png
from .report import Evaluation
from .verdict import MAX_SHORTCUT_QWK


def write_html_report(path: Path, evaluation: Evaluation, reference: ReferenceDataset) -> None:
    """Write `evaluation` to `path`, embedding its nearest real images from `reference`."""
    features = evaluation.features
    neighbors = evaluation.nearest_neighbors[: len(features.nearest_examples)]
    real_images = reference.include_ungraded().read_pixels([n["real_row"] for n in neighbors])
    matches = []
    for neighbor, pixels in zip(neighbors, features.nearest_examples, strict=True):
        real_pixels = real_images[neighbor["real_row"]]
        matches.append((neighbor, pixels, real_pixels[:, :: -1 if neighbor["mirrored"] else 1]))
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        data_uri=_encode_data_uri,
        format_count=lambda count: f"{count:,}",
        format_fixed=_format_fixed,
    )
    template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    html = environment.from_string(template).render(
        evaluation.report,
        matches=matches,
        pairs=evaluation.report.get("pairs"),
        overlays={
            "First pairs, uncurated": _render_overlays(features.first_pairs),
            "Least aligned": _render_overlays(features.least_aligned_pairs),
        },
        lesion_overlays=[
            (image, overlay_lesion_mask(image.pixels, decode_png(image.lesion_png)))
            for image in features.first_with_lesion_masks
            if image.lesion_png
        ],
        examples_by_grade=dict(sorted(features.examples_by_grade.items())),
        grade_names=[name.replace("no_dr", "no DR") for name in evaluation.report["classes"]],
        metrics=list_measured_metrics(evaluation.report["realism"].values()),
        metric_titles=METRIC_TITLES,
        min_sample_sizes=MIN_SAMPLE_SIZES,
        max_shortcut_qwk=MAX_SHORTCUT_QWK,
    )
    write_text(path, html)


def _render_overlays(images: list[DecodedImage]) -> list[tuple[np.ndarray, np.ndarray]]:
    return [
        (image.pixels, overlay_vessel_mask(image.pixels, image.vessel_mask))
        for image in images
        if image.vessel_mask is not None
    ]


def _format_fixed(value: float, digits: int) -> str:
    return f"{value:z.{digits}f}".replace("-", "−")


def _encode_data_uri(pixels: np.ndarray) -> str:
    buffer = io.BytesIO()
    # No chroma subsampling, because a small haemorrhage differs from the retina mainly in colour.
    Image.fromarray(pixels).save(buffer, "JPEG", quality=95, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
