"""`benchmark conditioning`."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

import synthfundus
from synthfundus.runtime.extractor_names import INCEPTION

from .common import format_with_interval, print_table, run_command
from .options import (
    DeviceOption,
    ExtractorOption,
    JsonOption,
    LabelsOption,
    OutOption,
    RecipeOption,
    SetOption,
    ShrinkOption,
    SourcesArgument,
    WorkspaceOption,
)

if TYPE_CHECKING:
    from synthfundus.benchmarks.conditioning.contrasts import VariantRow
    from synthfundus.benchmarks.conditioning.run import ConditioningResult

_MEASURE_TITLES = {"kid": "KID", "grader": "QWK by the grader", "probe": "QWK by the probe"}


def conditioning(
    sources: SourcesArgument = None,
    recipe: RecipeOption = None,
    shrink: ShrinkOption = False,
    minutes: Annotated[
        float | None, typer.Option(help="Each variant's time budget. Default: the recipe's.")
    ] = None,
    n: Annotated[int, typer.Option(help="Images to score for each row.")] = 1000,
    assignments: SetOption = None,
    labels: LabelsOption = None,
    extractor: ExtractorOption = INCEPTION,
    out: OutOption = None,
    workspace: WorkspaceOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare one-hot and ordinal grades, with and without structure. A rerun resumes."""

    def run_benchmark() -> "ConditioningResult":
        from synthfundus.config.overrides import parse_overrides

        return synthfundus.benchmark(
            "conditioning",
            *sources or (),
            recipe=recipe,
            shrink=shrink,
            minutes=minutes,
            n=n,
            settings=parse_overrides(assignments or ()),
            labels=labels,
            extractor=extractor,
            out=out,
            workspace=workspace,
            device=device,
        )

    run_command(run_benchmark, _print_result, as_json)


def _print_result(result: "ConditioningResult") -> None:
    _print_realism(result["rows"], "kid", "KID ×1000")
    _print_realism(result["rows"], "fid", "FID")
    rows = [
        [
            row["name"],
            *(
                format_with_interval(x["qwk"], x["interval"], 2)
                for x in (row["grader"], row["probe"])
            ),
            " ".join(f"{position:.2f}" for position in row["margins"] or ()),
        ]
        for row in result["rows"]
    ]
    real_qwks = ["-" if qwk is None else f"{qwk:.2f}" for qwk in result["real_qwk"].values()]
    rows.append(["real, held out", *real_qwks, ""])
    print_table(["QWK", *result["real_qwk"], "Learned margins"], rows)
    typer.echo()
    print_table(
        ["Against one-hot", "Measure", "Difference", "Noise", "Outcome"],
        (
            [
                contrast["name"],
                _MEASURE_TITLES[contrast["measure"]],
                f"{contrast['difference']:+.2f}",
                f"{contrast['noise']:.2f}",
                contrast["outcome"],
            ]
            for contrast in result["contrasts"]
        ),
    )
    typer.echo(f"± is a 95% interval; - means too few images. Features: {result['extractor']}.")
    typer.echo(result["path"])


def _print_realism(rows: list["VariantRow"], metric: Literal["kid", "fid"], title: str) -> None:
    cells: list[list[object]] = []
    for row in rows:
        estimates = (comparison[metric] for comparison in row["realism"].values())
        cells.append(
            [row["name"], *(format_with_interval(x["value"], x["interval"], 0) for x in estimates)]
        )
    comparisons = rows[0]["realism"]
    baselines = (comparison[metric]["floor"] for comparison in comparisons.values())
    cells.append(["real against real", *("-" if x is None else f"{x:.1f}" for x in baselines)])
    cells.append(["sample size", *(x["sample_size"] for x in comparisons.values())])
    print_table([title, *comparisons], cells)
    typer.echo()
