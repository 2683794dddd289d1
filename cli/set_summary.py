"""Printing the set that `generate` or `filter` wrote."""

from typing import TYPE_CHECKING

import typer

from .common import print_counts_by_grade

if TYPE_CHECKING:  # Importing it would load torch for `--help`.
    from synthfundus.generation.finalization import SetSummary


def print_set_summary(result: "SetSummary") -> None:
    """Print a set's counts by grade, its copy check status and a passed FID gate."""
    rejections = {f"failed {name}": counts for name, counts in result["rejections"].items()}
    print_counts_by_grade(
        {"accepted": result["counts"], "candidates": result["candidates"], **rejections}
    )
    if not result["checked_for_copies"]:
        typer.echo(
            "Unchecked for copies of training images that are not available here, such as the "
            "starter's; `filter --real DATA` checks for those."
        )
    if result["fid_gate"] and result["fid_gate"]["passed"]:
        typer.echo(f"Passed the FID gate: {_format_gate(result)}.")


def exit_if_gate_failed(result: "SetSummary") -> None:
    """Exit with status 1 if the set failed its FID gate."""
    if result["fid_gate"] and not result["fid_gate"]["passed"]:
        typer.echo(
            f"The set failed its FID gate and cannot be published: {_format_gate(result)}; "
            "inspect it with `evaluate`.",
            err=True,
        )
        raise typer.Exit(1)


def _format_gate(result: "SetSummary") -> str:
    gate = result["fid_gate"]
    assert gate is not None
    if gate["fid"] is None:
        return f"the gate {gate['reason']}"
    return (
        f"{'its source scored ' * gate['inherited']}{gate['fid']:.1f} against a limit of "
        f"{gate['max_fid']:g}, with a real-versus-real baseline of {gate['floor']:.1f}"
    )
