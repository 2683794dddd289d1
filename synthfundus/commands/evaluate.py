"""The `evaluate` command."""

from importlib.metadata import version
from typing import cast

from ..evaluation.copies import list_copy_rows
from ..evaluation.evaluators import CheckpointGrader
from ..evaluation.html_report import write_html_report
from ..evaluation.report import evaluate_source
from ..evaluation.schema import Report
from ..features.extractor import FeatureExtractor
from ..features.reference import ReferenceDataset
from ..generation.results import record_copy_finding, record_evaluation
from ..generation.results_file import EvaluationSummary
from ..ingest.dataset_import import DataSource, LabelSource, resolve_label_table
from ..ingest.directory_source import open_image_source
from ..ingest.lookup import get_reference_classes, resolve_reference_dataset
from ..model.lookup import resolve_model
from ..runtime.device import select_device, translate_out_of_memory
from ..runtime.device_choice import apply_device_argument
from ..runtime.extractor_names import INCEPTION
from ..runtime.logging import log_info
from ..runtime.paths import PathLike
from ..storage.atomic_io import read_json, write_json
from ..storage.checksums import compute_fingerprint
from ..storage.manifests import ReportManifest
from ..storage.outputs import finalize_output, lock_output_directory, read_manifest, verify_files
from ..storage.workspace import Workspace


class EvaluateResult(Report):
    """The report, and the `path` of the directory with report.json and report.html."""

    path: str


@apply_device_argument
@translate_out_of_memory("free GPU memory, or use --device cpu")
def evaluate(
    set: PathLike | None = None,
    *,
    real: DataSource | None = None,
    labels: LabelSource | None = None,
    judge: PathLike | None = None,
    extractor: str = INCEPTION,
    device: str | None = None,
    out: PathLike | None = None,
    workspace: PathLike | None = None,
) -> EvaluateResult:
    """Compare synthetic images with real photographs, and write report.json and report.html.

    Args:
        set: A generated set, or a directory of graded images. Default: the latest set.
        real: Prepared or raw real photographs. Default: the generator's training data.
        labels: The label table for a directory of images.
        judge: A model whose grader checks the labels. Default: a linear probe.
        extractor: The timm model for FID and KID features, or `untrained`.
        device: "auto", "cpu", "cuda" or "cuda:N". By default CUDA if there is a GPU.
        out: The output directory. Default: one in the workspace.
        workspace: The workspace directory.

    Returns:
        The output `path`, and report.json without its per-image `nearest` and `copy_rows`.

    Raises:
        UserError: If an input is missing or unusable, or `judge` is not independent of the set.
    """
    store, device_context = Workspace(workspace), select_device("fp32")
    label_table = resolve_label_table(store, labels)
    source = open_image_source(
        store.find_output("set", set), label_table, lambda: get_reference_classes(store, real)
    )
    lineage = source.manifest.model if source.manifest else None
    dataset = resolve_reference_dataset(store, real, source.resolution, lineage)
    if source.has_grades:
        source.classes.check_matches(dataset.classes, dataset.path)
    reference = ReferenceDataset.open(dataset, source.resolution, source.has_grades)
    grader = None
    if judge is not None:
        judge_directory = resolve_model(store, judge)
        grader = CheckpointGrader(judge_directory, source.manifest, reference, device_context)
    feature_extractor = FeatureExtractor(extractor, device_context)

    grader_files = grader.manifest.files if grader else None
    fingerprint = compute_fingerprint(
        [source.fingerprint, reference.manifest, extractor, grader_files, version("synthfundus")]
    )
    name = f"{source.path.name[:100]}-{fingerprint[:8]}"
    directory = store.get_output_directory("report", name, out)
    json_path, html_path = directory / "report.json", directory / "report.html"
    with lock_output_directory(directory, "report", fingerprint) as header:
        if header.complete:
            verify_files(directory, read_manifest(directory, ReportManifest))
            log_info(f"Reusing the complete report in {directory}")
        else:
            evaluation = evaluate_source(source, reference, feature_extractor, grader, store)
            copy_rows = list_copy_rows(evaluation.features.columns, evaluation.report["copies"])
            per_image = {"copy_rows": copy_rows, "nearest": evaluation.nearest_neighbors}
            write_json(json_path, {**evaluation.report, **per_image})
            write_html_report(html_path, evaluation, reference)
            finalize_output(directory, header, [json_path, html_path], ReportManifest())
    content = read_json(json_path)
    del content["nearest"]
    record_copy_finding(source.path, content["real"]["count"], content.pop("copy_rows"))
    report = cast(Report, content)
    record_evaluation(source.path, fingerprint, _summarize_for_card(report, judge is not None))
    return {"path": str(directory), **report}


def _summarize_for_card(report: Report, used_judge: bool) -> EvaluationSummary:
    kid, coverage = report["realism"]["all"]["kid"], report["realism"]["all"]["coverage"]
    metrics = {
        "Coverage": [coverage["value"], coverage["floor"]],
        "KID × 1,000": [kid["value"], kid["floor"]],
    }
    if report["graded"]:
        for title, agreement in (
            ("QWK of an independent grader", report["grades"]),
            ("QWK from haze alone", report["haze"]),
            ("QWK from aperture and colour alone", report["shortcut"]),
        ):
            metrics[title] = [agreement["set"]["qwk"], agreement["real"]["qwk"]]
    return {
        "verdict": report["verdict"],
        "warnings": [warning["text"] for warning in report["warnings"]],
        "copies": any(warning["code"].endswith("copies") for warning in report["warnings"]),
        "extractor": report["extractor"],
        "real_count": report["real"]["count"],
        "sources": [str(source["name"]) for source in report["real"]["sources"]],
        "figures": metrics,
        "judged": used_judge,
    }
