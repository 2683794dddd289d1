"""The `prepare` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import synthfundus

from .common import print_counts_by_grade, print_table, run_command
from .options import JsonOption, LabelsOption, OutOption, WorkspaceOption

if TYPE_CHECKING:
    from synthfundus.commands.prepare import PrepareResult


def prepare(
    sources: Annotated[
        list[Path], typer.Argument(help="Directories of photographs or shards, or Hub dataset ids.")
    ],
    labels: LabelsOption = None,
    grade_column: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The grade column's header, or its number from 1. Default: detected.",
        ),
    ] = None,
    classes: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,...", help="2 to 10 class names, least severe first. Default: ICDR 0 to 4."
        ),
    ] = None,
    grades: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,C,D,E", help="The labels of each grade. Join several labels with +."
        ),
    ] = None,
    grades_from: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE",
            help="What gives the grades: tables, directories, or a directory depth from 1.",
        ),
    ] = None,
    patient_column: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The patient column's header, or its number from 1. Default: detected.",
        ),
    ] = None,
    patient_pattern: Annotated[
        str | None,
        typer.Option(
            metavar="REGEX", help="A pattern whose first group is the patient in an image's path."
        ),
    ] = None,
    eyeq: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="An EyeQ quality table: keep only what it rates Good."),
    ] = None,
    size: Annotated[
        int | None, typer.Option(help="Width and height in pixels. Default: 256; 512 with masks.")
    ] = None,
    min_quality: Annotated[
        float | None, typer.Option(help="Reject images below this quality score. Default: 0.2.")
    ] = None,
    terms: Annotated[
        str | None, typer.Option(help="The licence or terms of your photographs, for cards.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the labels' sources without decoding images.")
    ] = False,
    out: OutOption = None,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Crop, validate, deduplicate and split photographs and their masks."""
    run_command(
        lambda: synthfundus.prepare(
            *sources,
            labels=labels,
            grade_column=grade_column,
            classes=classes,
            grades=grades,
            grades_from=grades_from,
            patient_column=patient_column,
            patient_pattern=patient_pattern,
            eyeq=eyeq or (),
            size=size,
            min_quality=min_quality,
            terms=terms,
            dry_run=dry_run,
            out=out,
            workspace=workspace,
        ),
        _print_result,
        as_json,
    )


def _print_result(result: "PrepareResult") -> None:
    if "ungraded" not in result or any(map(any, result["counts"].values())):
        print_counts_by_grade(result["counts"])
    if "ungraded" in result:
        rows = {
            "with a vessel mask": result.get("pairs"),
            "with a lesion mask": result.get("lesion_masks"),
            "without a grade": result["ungraded"],
        }
        cells = ([name, *counts.values()] for name, counts in rows.items() if counts)
        print_table(["", *result["ungraded"]], cells)
    provenance = result["provenance"]
    for name, counts in (
        ("Grades", provenance["grades"]),
        ("Patients", provenance["patients"]),
        ("Splits", provenance["splits"]),
    ):
        typer.echo(f"{name}: {'; '.join(f'{text} ({n:,})' for text, n in counts.items())}")
    verbs = ("Kept", "rejected") if result["path"] else ("Would decode", "reject")
    typer.echo(f"{verbs[0]} {result['kept']:,} and {verbs[1]} {result['rejected']:,}.")
    for reason, count in result["rejections"].items():
        typer.echo(f"  {reason}: {count:,}")
    if result["path"]:
        typer.echo(result["path"])
