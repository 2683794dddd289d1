from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import synthfundus
from synthfundus.runtime.extractor_names import INCEPTION

from .common import format_with_interval, print_table, run_command
from .options import (
    DeviceOption,
    ExtractorOption,
    ImagesArgument,
    JsonOption,
    LabelsOption,
    OutOption,
    RealOption,
    WorkspaceOption,
)

if TYPE_CHECKING:
    from synthfundus.commands.evaluate import EvaluateResult
    from synthfundus.features.comparison import MetricEstimate


def evaluate(
    set: ImagesArgument = None,
    real: RealOption = None,
    labels: LabelsOption = None,
    judge: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="Check labels with its grader. Default: a linear probe."
        ),
    ] = None,
    extractor: ExtractorOption = INCEPTION,
    out: OutOption = None,
    workspace: WorkspaceOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare a set with real images, and write report.json and report.html."""
    run_command(
        lambda: synthfundus.evaluate(
            set,
            real=real,
            labels=labels,
            judge=judge,
            extractor=extractor,
            out=out,
            workspace=workspace,
            device=device,
        ),
        _print_result,
        as_json,
    )


def _print_result(result: "EvaluateResult") -> None:
    typer.echo(result["verdict"])
    for warning in result["warnings"]:
        typer.echo(f"- {warning['text']}")
    _print_distribution_metrics(result)
    if pairs := result.get("pairs"):
        typer.echo()
        print_table(
            ["Mask median", "This set", "Real"],
            (
                [name, values["median"], values["real_median"] if pairs["real_count"] else "-"]
                for name, values in (
                    ("alignment", pairs["alignment"]),
                    ("density", pairs["density"]),
                    ("fragments", pairs["fragments"]),
                )
            ),
        )
    if result["graded"]:
        _print_agreement(result)
    typer.echo(Path(result["path"], "report.html"))


def _print_distribution_metrics(result: "EvaluateResult") -> None:
    # Imported here, so that --help does not load torch.
    from synthfundus.features.comparison import METRIC_TITLES, list_measured_metrics

    rows = {key: row for key, row in result["realism"].items() if key == "all" or result["graded"]}
    measured_rows = {key: row for key, row in rows.items() if row["kid"]["value"] is not None}
    metrics = list_measured_metrics(rows.values())
    if not measured_rows:
        return  # The `too_few` warning gives the reason.
    typer.echo(f"\n{result['extractor']} features; real-versus-real baseline in parentheses:")
    print_table(
        ["Grade", "Sample", *(METRIC_TITLES[metric] for metric in metrics)],
        (
            [key, row["sample_size"], *(_format_with_baseline(m, row[m]) for m in metrics)]
            for key, row in measured_rows.items()
        ),
    )
    for key in sorted(rows.keys() - measured_rows.keys()):
        typer.echo(f"Grade {key} is omitted: it {rows[key]['kid']['reason']}.")
    if "fid" not in metrics:
        typer.echo(f"FID is omitted: it {rows['all']['fid']['reason']}.")


def _print_agreement(result: "EvaluateResult") -> None:
    rows = []
    for title, agreement in (
        ("Grader", result["grades"]),
        ("Aperture and colour alone", result["shortcut"]),
        ("Haze alone", result["haze"]),
    ):
        estimates = agreement["set"], agreement["real"]
        rows.append([title, *(format_with_interval(e["qwk"], e["interval"], 2) for e in estimates)])
    typer.echo()
    print_table(["QWK", "This set", "Real"], rows)


def _format_with_baseline(metric: str, estimate: "MetricEstimate") -> str:
    digits = 1 if metric in ("kid", "fid") else 2
    if estimate["value"] is None:
        return "too few"
    return f"{estimate['value']:.{digits}f} ({estimate['floor']:.{digits}f})"
