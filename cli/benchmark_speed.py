"""`benchmark speed` and `benchmark training`."""

from typing import TYPE_CHECKING, Annotated

import typer

import synthfundus
from synthfundus.runtime.extractor_names import INCEPTION

from .common import print_table, run_command
from .options import (
    DeviceOption,
    ExtractorOption,
    JsonOption,
    ModelOption,
    OutOption,
    RealOption,
    SourcesArgument,
    WorkspaceOption,
)

if TYPE_CHECKING:
    from synthfundus.benchmarks.speed.sampling import QualityResult, SpeedResult
    from synthfundus.benchmarks.speed.training import TrainingSpeedResult

_METRIC_TITLES = {
    "kid": "KID ×1000",
    "grade_qwk": "Grade QWK",
    "utility_qwk": "Utility QWK",
    "mask_fit": "Mask fit",
    "mask_density": "Density",
    "mask_fragments": "Fragments",
}


def speed(
    sources: SourcesArgument = None,
    model: ModelOption = None,
    recipe: Annotated[
        str | None, typer.Option(help="Train this recipe on the sources, and time that model.")
    ] = None,
    pairs: Annotated[bool, typer.Option("--pairs", help="Time pairs, not images.")] = False,
    size: Annotated[int | None, typer.Option(help="Width in pixels. Default: the model's.")] = None,
    stock_steps: Annotated[
        int | None, typer.Option(help="Stock solver steps. Default: 6; --quality searches.")
    ] = None,
    quality: Annotated[
        bool, typer.Option("--quality", help="Score the samplers too, which takes much longer.")
    ] = False,
    n: Annotated[int, typer.Option(help="Images to score for each sampler and seed.")] = 1000,
    real: RealOption = None,
    extractor: ExtractorOption = INCEPTION,
    out: OutOption = None,
    workspace: WorkspaceOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time our sampler against the paper's and stock diffusers, from noise to written shards."""
    run_command(
        lambda: synthfundus.benchmark(
            "speed",
            *sources or (),
            model=model,
            recipe=recipe,
            pairs=pairs,
            size=size,
            stock_steps=stock_steps,
            quality=quality,
            n=n,
            real=real,
            extractor=extractor,
            out=out,
            workspace=workspace,
            device=device,
        ),
        _print_sampling_result,
        as_json,
    )


def training(
    model: ModelOption = None,
    real: RealOption = None,
    minutes: Annotated[float, typer.Option(help="The stock network's time budget.")] = 24,
    stock_rate: Annotated[float, typer.Option(help="The stock network's learning rate.")] = 1e-3,
    n: Annotated[int, typer.Option(help="Images to score for each network.")] = 500,
    extractor: ExtractorOption = INCEPTION,
    out: OutOption = None,
    workspace: WorkspaceOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time our denoiser's training against a stock UNet2DModel's. A rerun resumes."""
    run_command(
        lambda: synthfundus.benchmark(
            "training",
            model=model,
            real=real,
            minutes=minutes,
            stock_rate=stock_rate,
            n=n,
            extractor=extractor,
            out=out,
            workspace=workspace,
            device=device,
        ),
        _print_training_result,
        as_json,
    )


def _print_sampling_result(result: "SpeedResult") -> None:
    if quality := result["quality"]:
        _print_quality(quality)
    print_table(
        ["Without filters", "NFE", "Images per second"],
        (
            [f"{role}: {sampler['name']}", sampler["passes"], f"{sampler['images_per_second']:.2f}"]
            for role, sampler in result["samplers"].items()
        ),
    )
    typer.echo(
        f"Ours is {result['speedup_vs_paper']:.1f}× the paper's sampler and "
        f"{result['speedup_vs_stock']:.1f}× stock diffusers ({result['hardware']})."
    )
    if not quality:
        typer.echo("The samplers' quality was not compared; add --quality.")
    typer.echo()
    print_table(
        ["Our stages", "ms per image"],
        ([stage, f"{duration:.2f}"] for stage, duration in result["milliseconds"].items()),
    )
    typer.echo(f"The filters take {result['filters_vs_stock']:.2f}× the time of stock sampling.")
    if result["accepted_per_second"]:
        typer.echo(
            f"{result['accepted_per_second']:.1f} accepted images per second, at an acceptance "
            f"rate of {result['accepted_fraction']:.0%}."
        )
    typer.echo(result["path"])


def _print_quality(quality: "QualityResult") -> None:
    samplers = [("slow", quality["slow"]), ("ours", quality["ours"])]
    samplers += [("stock", sampler) for sampler in quality["stock"]]
    metrics = [name for name in _METRIC_TITLES if name in quality["slow"]["metrics"]]
    print_table(
        ["Sampler", "Seeds", *(_METRIC_TITLES[name] for name in metrics), "Keeps quality"],
        (
            [
                f"{role}: {sampler['name']}",
                sampler["seeds"],
                *(f"{sampler['metrics'][name]:.3f}" for name in metrics),
                "yes" if sampler["keeps_quality"] else "no",
            ]
            for role, sampler in samplers
        ),
    )
    typer.echo(f"{quality['n']:,} images per seed. Features: {quality['extractor']}.\n")


def _print_training_result(result: "TrainingSpeedResult") -> None:
    print_table(
        ["Network", "Parameters", "Minutes", "Steps", "Held-out loss", _METRIC_TITLES["kid"]],
        (
            [
                name.split("-")[0],
                f"{arm['parameters']:,}",
                f"{arm['seconds'] / 60:.1f}",
                f"{arm['steps']:,}",
                f"{arm['metrics']['held_out_loss']:.3f}",
                f"{arm['kid']:.1f}",
            ]
            for name, arm in result["arms"].items()
        ),
    )
    if speedup := result["speedup"]:
        typer.echo(f"Ours reaches the stock network's KID at least {speedup:.1f}× sooner.")
    else:
        typer.echo("Ours did not reach the stock network's KID in half the time.")
    typer.echo(result["path"])
