"""Severity sweeps: the grader's predictions for samples at fractional severities."""

from itertools import product
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from matplotlib.figure import Figure
from pydantic import JsonValue

from ..filters.grader_inference import GraderInference
from ..model.checkpoint import Checkpoint
from ..model.components import load_grader
from ..model.generator import ImageGenerator, SampleRequest
from ..runtime.logging import track_progress
from ..runtime.seeding import derive_seed
from ..storage.atomic_io import write_atomically
from ..storage.contact_sheets import write_contact_sheet

_EXAMPLE_COUNT = 3
# The Okabe-Ito palette, which colour-blind readers can distinguish.
_COLORS = "#0072B2", "#009E73", "#E69F00", "#D55E00", "#CC79A7"
_MARKERS = "os"


class SweepReport(TypedDict):
    """The content of sweep.json. `proportions` is indexed by `[severity][predicted grade]`."""

    n: int
    seed: int
    sampling: dict[str, JsonValue]
    severities: list[float]
    classes: list[str]
    margins: list[float] | None
    proportions: list[list[float]]
    mean_scores: list[float]


def score_severities(
    checkpoint: Checkpoint, severities: list[float], image_count: int, seed: int
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Sample and grade `image_count` unfiltered images at each severity.

    All severities share their seeds, so that differences between them are not sampling noise.

    Returns:
        The scores (len(severities), image_count), and the first images (3, H, W, 3) per severity.
    """
    generator = ImageGenerator.from_checkpoint(checkpoint)
    grader = GraderInference(
        load_grader(checkpoint), checkpoint.normalization, checkpoint.device_context
    )
    seed_pairs = [
        (derive_seed("sweep", "noise", seed, row), derive_seed("sweep", "shot", seed, row))
        for row in range(image_count)
    ]
    scores, examples, batch_size = [], [], checkpoint.recipe.batch_size
    with track_progress("Sweeping") as update_progress:
        for severity_index, severity in enumerate(severities):
            for start in range(0, image_count, batch_size):
                batch_seeds = seed_pairs[start : start + batch_size]
                images = generator([SampleRequest(severity, *seeds) for seeds in batch_seeds])
                scores.append(grader(images).grades.cpu())
                if start == 0:
                    examples.append(images.pixels[:_EXAMPLE_COUNT].cpu().numpy())
                completed = severity_index * image_count + start + len(images)
                update_progress(completed, len(severities) * image_count)
    return torch.cat(scores).view(len(severities), image_count).double().numpy(), examples


def write_sweep_samples(path: Path, severities: list[float], examples: list[np.ndarray]) -> None:
    """Write a contact sheet with one row per seed and one column per severity."""
    rows = {
        tuple(f"eye {row + 1}, stage {severity:g}" for severity in severities): images
        for row, images in enumerate(zip(*examples, strict=True))
    }
    write_contact_sheet(path, rows)


def write_sweep_plot(path: Path, report: SweepReport) -> None:
    """Plot the fraction of each predicted grade against the requested severity, as a PNG file."""
    grades = range(len(report["classes"]))
    ticks = report["margins"] or list(grades)
    positions = np.interp(report["severities"], grades, ticks)
    names = [name.replace("no_dr", "no DR") for name in report["classes"]]
    figure = Figure((8, 4.2), dpi=150, layout="constrained")
    axes = figure.subplots()
    curves = np.transpose(report["proportions"])
    for fractions, name, (marker, color) in zip(
        curves, names, product(_MARKERS, _COLORS), strict=False
    ):
        axes.plot(
            positions, fractions, f"{marker}-", color=color, label=name, markersize=4, clip_on=False
        )
    axes.set_xticks(ticks, [f"{name}\n{tick:.3g}" for name, tick in zip(names, ticks, strict=True)])
    axes.set(
        xlabel="Requested severity" + (", on the learned margins" if report["margins"] else ""),
        ylabel=f"Fraction of {report['n']:,} unfiltered images",
        ylim=(0, 1),
    )
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(title="Predicted grade", loc="outside upper center", ncols=5, frameon=False)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png")
