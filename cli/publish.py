from typing import TYPE_CHECKING, Annotated

import typer

import synthfundus

from .common import run_command
from .options import DeviceOption, JsonOption, OutOption, WorkspaceOption

if TYPE_CHECKING:
    from synthfundus.publishing.release import PublishResult


def publish(
    set: Annotated[
        str | None, typer.Argument(help="A directory or a name. Default: the latest set.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="Publish this model instead, without its copy index.")
    ] = None,
    repo: Annotated[
        str | None,
        typer.Option(
            metavar="OWNER/NAME", help="The repository. Default: your user and the set's name."
        ),
    ] = None,
    format: Annotated[str, typer.Option(help="parquet or webdataset.")] = "parquet",
    license: Annotated[
        str | None, typer.Option(help="A Hub licence id, such as cc-by-sa-4.0.")
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Make the repository public. Requires --license.")
    ] = False,
    override: Annotated[
        list[str] | None,
        typer.Option(
            metavar="license|verdict",
            help="Go public despite the sources' terms or a 'Do not use' verdict. Repeatable.",
        ),
    ] = None,
    copy_sample: Annotated[
        int | None,
        typer.Option(metavar="N", help="Sample size for a model's copy rate. Default: 1,000."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Build and verify the export offline; upload nothing.")
    ] = False,
    out: OutOption = None,
    workspace: WorkspaceOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Upload a set or a model to the Hugging Face Hub, privately by default."""
    run_command(
        lambda: synthfundus.publish(
            set,
            model=model,
            repo=repo,
            format=format,
            license=license,
            public=public,
            override=override,
            copy_sample=copy_sample,
            dry_run=dry_run,
            out=out,
            workspace=workspace,
            device=device,
        ),
        _print_result,
        as_json,
    )


def _print_result(result: "PublishResult") -> None:
    for objection in result["objections"]:
        typer.echo(f"An upload would be refused: {objection}")
    if not result["files"]:
        return
    subject = f"{result['count']:,} images" if "count" in result else "the model"
    subject += f" ({result['bytes'] / 1e6:,.1f} MB)"
    if copy_rate := result.get("copy_rate"):
        flagged_count, sample_size = copy_rate["flagged"]["copies"], copy_rate["count"]
        typer.echo(f"The copy check flagged {flagged_count} of {sample_size:,} images.")
    if result["dry_run"]:
        typer.echo(f"Built and verified {subject}; nothing was uploaded.\n{result['path']}")
    else:
        visibility = "privately" if result["private"] else "publicly"
        typer.echo(f"Published {subject} {visibility}.\n{result['url']}")
