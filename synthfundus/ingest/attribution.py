"""The credit and terms of each source, as lineage records them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from filelock import FileLock

from ..runtime.logging import log_info
from ..storage.atomic_io import read_json, write_json
from ..storage.manifests import SourceCredit
from ..storage.workspace import Workspace
from .public_datasets import PUBLIC_DATASETS
from .records import SourceRecord

_NOT_STATED = "not stated"
_TERMS_FILENAME = "terms.json"


def describe_sources(
    records: Iterable[SourceRecord], terms: Mapping[Path, str] | None
) -> dict[Path, SourceCredit]:
    """Return a credit for each origin of `records`.

    A source that is not a public data set gets a number instead of a name, because lineage is
    published and a directory's name may identify a clinic.

    Args:
        records: The photographs that are used.
        terms: The user's terms for the photographs below each directory.
    """
    records_by_origin, credits = defaultdict(list), {}
    for record in records:
        records_by_origin[record.origin].append(record)
    for number, (origin, members) in enumerate(sorted(records_by_origin.items()), 1):
        stated_terms = [
            text
            for directory, text in (terms or {}).items()
            if any(record.path.is_relative_to(directory) for record in members)
        ]
        name, credit = f"Source {number}", _NOT_STATED
        source_terms = "; ".join(dict.fromkeys(stated_terms)) or _NOT_STATED
        dataset_names = {record.public_dataset or "" for record in members}
        if len(dataset_names) == 1 and (dataset := PUBLIC_DATASETS.get(dataset_names.pop())):
            name, source_terms, credit = dataset.name, dataset.terms, dataset.credit
            if stated_terms:
                log_info(f"{origin} is {name}, so its published terms apply instead of --terms.")
        credits[origin] = SourceCredit(
            name=name, terms=source_terms, credit=credit, kept=len(members)
        )
    return credits


def load_terms(workspace: Workspace, sources: Iterable[Path]) -> dict[Path, str]:
    """Return the terms that `save_terms` last stored for each of `sources` or a parent of it."""
    path = workspace.root / _TERMS_FILENAME
    stored, terms = read_json(path) if path.exists() else {}, {}
    for source in sources:
        keys = (str(directory) for directory in (source, *source.parents))
        if key := next((key for key in keys if key in stored), None):
            terms[source] = stored[key]
    return terms


def save_terms(workspace: Workspace, terms: Mapping[Path, str]) -> None:
    """Store the `terms` of source directories, so that later commands need not repeat them."""
    path = workspace.root / _TERMS_FILENAME
    workspace.root.mkdir(parents=True, exist_ok=True)
    with FileLock(workspace.root / ".terms.lock"):
        stored = read_json(path) if path.exists() else {}
        write_json(path, stored | {str(source): text for source, text in terms.items()})
