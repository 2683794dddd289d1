"""A benchmark's report directory: `table.json` and an optional plot."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from ..metrics.bootstrap import Estimate
from ..runtime.paths import PathLike
from ..storage.atomic_io import write_atomically, write_json
from ..storage.checksums import compute_fingerprint
from ..storage.manifests import ManifestHeader, ReportManifest
from ..storage.outputs import finalize_output, lock_output_directory
from ..storage.workspace import Workspace

TABLE_FILENAME = "table.json"
# The Okabe-Ito palette, which readers with color vision deficiency can distinguish.
BLACK, BLUE, GREEN, VERMILION = "#000000", "#0072B2", "#009E73", "#D55E00"


@dataclass(frozen=True)
class Report:
    """A locked report directory, which also caches the benchmark's intermediate results."""

    directory: Path
    header: ManifestHeader

    def save(self, table: Mapping[str, object], plots: Mapping[str, Figure] | None = None) -> None:
        """Write `table` and the `plots` by filename, and mark the report complete."""
        paths = [self.directory / TABLE_FILENAME]
        write_json(paths[0], table)
        for filename, figure in (plots or {}).items():
            paths.append(self.directory / filename)
            with write_atomically(paths[-1]) as temporary_path:
                figure.savefig(temporary_path, format="png")
        finalize_output(self.directory, self.header, paths, ReportManifest())


@contextmanager
def open_report(
    workspace: Workspace, name: str, inputs: Sequence[object], out: PathLike | None
) -> Iterator[Report]:
    """Lock the report directory of benchmark `name`. Equal `inputs` resume the same report."""
    fingerprint = compute_fingerprint([name, *inputs])
    directory = workspace.get_output_directory("report", f"{name}-{fingerprint[:8]}", out)
    with lock_output_directory(directory, "report", fingerprint) as header:
        yield Report(directory, header)


class PlotRow(NamedTuple):
    """One arm of a forest plot. `estimates` is keyed by panel, and may omit panels."""

    label: str
    color: str
    estimates: Mapping[str, Estimate]


def plot_intervals(
    rows: Sequence[PlotRow], titles: Mapping[str, str], axis_label: str, *, mark_zero: bool = False
) -> Figure:
    """Return a forest plot with one panel for each key of `titles`."""
    size = 3 + 2.8 * len(titles), 1.5 + 0.3 * len(rows)
    figure = Figure(size, dpi=140, layout="constrained")
    (panels,) = figure.subplots(1, len(titles), sharex=True, sharey=True, squeeze=False)
    for axes, (panel, title) in zip(panels, titles.items(), strict=True):
        for position, row in enumerate(rows):
            if (estimate := row.estimates.get(panel)) and estimate["interval"]:
                axes.plot(estimate["interval"], [position] * 2, color=row.color)
                axes.plot(estimate["value"], position, "o", color=row.color, markersize=4)
        if mark_zero:
            axes.axvline(0, color=BLACK, linewidth=0.8)
        axes.set_title(title, fontsize=10, parse_math=False)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), [row.label for row in rows], parse_math=False)
    panels[0].invert_yaxis()
    figure.supxlabel(axis_label, fontsize=10)
    return figure
