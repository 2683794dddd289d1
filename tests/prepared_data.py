"""Readers of what `prepare` returns and writes, and builders of source directories."""

import csv
from pathlib import Path

from synthfundus.datasets.prepared import PreparedDataset
from synthfundus.ingest.discovery import discover_sources
from synthfundus.ingest.grade_scales import GradeScale
from synthfundus.ingest.label_tables import TableOptions
from synthfundus.ingest.resolution import LabelOptions
from synthfundus.storage.shards import SPLITS, get_shard_paths, read_samples


def read_samples_by_file(result, *splits):
    dataset = PreparedDataset.open(Path(result["path"]))
    samples = read_samples(get_shard_paths(dataset.path, dataset.manifest, *splits))
    return {sample.columns["file"]: sample for sample in samples}


def read_splits_by_file(result):
    return {name: split for split in SPLITS for name in read_samples_by_file(result, split)}


def read_rejection_reasons(result):
    with Path(result["path"], "rejected.csv").open() as file:
        return {Path(row["file"]).name: row["reason"] for row in csv.DictReader(file)}


def write_files(root, *images, **tables):
    """Write placeholders for `images`, whose pixels discovery does not read, and text `tables`."""
    for name, text in ({image: image for image in images} | tables).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")


def discover(root, *sources, check_scale=False, grades=None, **options):
    columns = (options.pop(key, None) for key in ("grade_column", "patient_column"))
    table = TableOptions(*columns, GradeScale.parse(grades))
    directories = [root / source for source in sources or [""]]
    return discover_sources(directories, LabelOptions(table=table, **options), check_scale)


def discover_metadata(root, *sources, **options):
    """Return each photograph's (grade, patient, split), or its rejection reason."""
    return {
        record.get_relative_name(root): record.rejection_reason
        or (record.grade, record.patient, record.split)
        for record in discover(root, *sources, **options).records
    }


def discover_grades(root, *sources, **options):
    return {r.get_relative_name(root): r.grade for r in discover(root, *sources, **options).records}
