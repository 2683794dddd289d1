"""`benchmark grading`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import synthfundus

from .common import format_with_interval, print_table, run_command
from .options import (
    DeviceOption,
    JsonOption,
    LabelsOption,
    NoFilterOption,
    OutOption,
    SetOption,
    SourcesArgument,
    WorkspaceOption,
)

if TYPE_CHECKING:
    from synthfundus.benchmarks.grading.run import GradingResult
    from synthfundus.benchmarks.grading.table import ArmResult

_METRIC_TITLES = {
    "balanced_accuracy": "Balanced accuracy",
    "auroc_any": "AUROC any",
    "auroc_referable": "referable",
    "recall_0": "Recall 0",
}


def grading(
    sources: SourcesArgument = None,
    synthetic: Annotated[
        str | None,
        typer.Option(
            metavar="SET", help="A set, or one directory per grade. Default: generate one."
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="The generator. Default: the one trained on this data, else the latest."),
    ] = None,
    recipe: Annotated[
        str | None, typer.Option(help="Train a model with this recipe first.")
    ] = None,
    from_: Annotated[
        str | None, typer.Option("--from", metavar="MODEL", help="Fine-tune this model first.")
    ] = None,
    minutes: Annotated[
        float | None, typer.Option(help="Time budget of that training. Default: the recipe's.")
    ] = None,
    assignments: SetOption = None,
    n: Annotated[int | None, typer.Option(help="Images to generate. Default: 2,000.")] = None,
    no_filter: NoFilterOption = False,
    tests: Annotated[
        list[Path] | None,
        typer.Option("--test", metavar="DATA", help="An external test set; repeatable."),
    ] = None,
    other_real: Annotated[
        list[Path] | None,
        typer.Option(metavar="DATA", help="Real data for control arms; repeatable."),
    ] = None,
    clinic: Annotated[
        int | None, typer.Option(metavar="N", help="Train and validate on only N real images.")
    ] = None,
    backbone: Annotated[
        str | None, typer.Option(metavar="NAME", help="Any timm model. Default: resnet18.a1_in1k.")
    ] = None,
    fine_tune: Annotated[
        bool | None,
        typer.Option(
            "--fine-tune/--frozen",
            help="Train the whole backbone, or none of it. Default: fine-tuned with CUDA.",
        ),
    ] = None,
    partial: Annotated[
        bool,
        typer.Option(
            "--partial",
            help="Train only a ResNet's third stage. The default without CUDA or --backbone.",
        ),
    ] = False,
    steps: Annotated[
        int | None,
        typer.Option(help="Steps per arm. Default: 400 frozen, 300 partial, 1,500 fine-tuned."),
    ] = None,
    seeds: Annotated[int, typer.Option(help="Training runs per arm.")] = 3,
    ratios: Annotated[
        list[float] | None,
        typer.Option("--ratio", help="Synthetic images per real image. Default: 0.25, 1 and 4."),
    ] = None,
    labels: LabelsOption = None,
    out: OutOption = None,
    workspace: WorkspaceOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure whether synthetic images improve a classifier. A rerun resumes."""

    def run_benchmark() -> "GradingResult":
        from synthfundus.config.overrides import parse_overrides

        return synthfundus.benchmark(
            "grading",
            *sources or (),
            synthetic=synthetic,
            model=model,
            recipe=recipe,
            from_=from_,
            minutes=minutes,
            settings=parse_overrides(assignments or ()),
            n=n,
            no_filter=no_filter,
            tests=tests or (),
            other_real=other_real or (),
            clinic=clinic,
            backbone=backbone,
            fine_tune=fine_tune,
            partial=partial,
            steps=steps,
            seeds=seeds,
            ratios=ratios or (),
            labels=labels,
            out=out,
            workspace=workspace,
            device=device,
        )

    run_command(run_benchmark, _print_result, as_json)


def _print_result(result: "GradingResult") -> None:
    metrics = [name for name in result["arms"]["real"]["scores"]["validation"] if name != "qwk"]
    titles = [_METRIC_TITLES.get(name, name.removeprefix("recall_")) for name in metrics]
    for test_name in result["verdicts"]:
        title = f"{test_name}: {sum(result['counts'][test_name]):,} images"
        rows = ([name, *_format_cells(arm, test_name)] for name, arm in result["arms"].items())
        print_table([title, "QWK", "Gain", "Verdict", *titles], rows)
        typer.echo()
    typer.echo("± is a 95% interval over test patients and training seeds.")
    for caveat in result["caveats"]:
        typer.echo(caveat)
    typer.echo(f"Validation chose “{result['chosen']}”, against “{result['baseline']}”:")
    for test_name, verdict in result["verdicts"].items():
        typer.echo(f"  {test_name}: {verdict}")
    typer.echo(result["path"])


def _format_cells(arm: "ArmResult", test_name: str) -> list[str]:
    values = [estimate["value"] for estimate in arm["scores"][test_name].values()]
    qwk, *others = ("-" if value is None else f"{value:.3f}" for value in values)
    if test_name not in arm["gains"]:
        return [qwk, "", "baseline", *others]
    gain = arm["gains"][test_name]["qwk"]
    return [qwk, format_with_interval(gain["value"], gain["interval"], 3), gain["verdict"], *others]
