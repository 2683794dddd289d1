"""`benchmark vessels` and `benchmark lesions`, which have the same options."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import synthfundus

from .common import format_with_interval, print_table, run_command
from .options import (
    DeviceOption,
    JsonOption,
    NoFilterOption,
    OutOption,
    SetOption,
    ShrinkOption,
    SourcesArgument,
    WorkspaceOption,
)

if TYPE_CHECKING:
    from synthfundus.benchmarks.segmentation.run import SegmentationResult


def _build_command(name: Literal["lesions", "vessels"]) -> Callable[..., None]:
    def command(
        sources: SourcesArgument = None,
        model: Annotated[
            str | None,
            typer.Option(help="A model of such masks. Default: the latest; else one is trained."),
        ] = None,
        recipe: Annotated[
            str | None, typer.Option(help="Train this recipe's segmenter. Default: the model's.")
        ] = None,
        shrink: ShrinkOption = False,
        n: Annotated[
            int, typer.Option(help="Synthetic pairs, and model-labelled photographs.")
        ] = 500,
        sizes: Annotated[
            list[int] | None,
            typer.Option("--size", help="Synthetic resolution; repeatable. Default: the model's."),
        ] = None,
        steps: Annotated[
            int | None, typer.Option(help="Optimizer steps per arm. Default: the recipe's.")
        ] = None,
        seeds: Annotated[int, typer.Option(help="Training runs per arm.")] = 3,
        no_filter: NoFilterOption = False,
        assignments: SetOption = None,
        out: OutOption = None,
        workspace: WorkspaceOption = None,
        device: DeviceOption = None,
        as_json: JsonOption = False,
    ) -> None:
        def run_benchmark() -> "SegmentationResult":
            from synthfundus.config.overrides import parse_overrides

            return synthfundus.benchmark(
                name,
                *sources or (),
                model=model,
                recipe=recipe,
                shrink=shrink,
                n=n,
                sizes=sizes or (),
                steps=steps,
                seeds=seeds,
                no_filter=no_filter,
                settings=parse_overrides(assignments or ()),
                out=out,
                workspace=workspace,
                device=device,
            )

        run_command(run_benchmark, _print_result, as_json)

    command.__name__ = name
    command.__doc__ = (
        f"Measure whether a segmenter of {name} learns from synthetic masks. A rerun resumes."
    )
    return command


lesions, vessels = _build_command("lesions"), _build_command("vessels")


def _print_result(result: "SegmentationResult") -> None:
    for test_name, title in result["columns"].items():
        scores = {
            name: arm["scores"][test_name]
            for name, arm in result["arms"].items()
            if test_name in arm["scores"]
        }
        rows = (
            [
                name,
                *(format_with_interval(x["value"], x["interval"], 3) for x in estimates.values()),
            ]
            for name, estimates in scores.items()
        )
        print_table([title, *next(iter(scores.values()))], rows)
        typer.echo()
    print_table(
        [f"Gain in {result['metric']} over real pairs alone", "Tested on", "Gain", "Outcome"],
        (
            [
                gain["arm"],
                result["columns"][gain["test"]],
                format_with_interval(gain["value"], gain["interval"], 3),
                gain["outcome"],
            ]
            for gain in result["gains"]
        ),
    )
    typer.echo("± is a 95% interval over test patients and training seeds. F1 is Dice.")
    if sources := result["labeller_sources"]:
        typer.echo(f"The generator's segmenter was trained on: {', '.join(sources)}.")
    for caveat in result["caveats"]:
        typer.echo(caveat)
    typer.echo(result["path"])
