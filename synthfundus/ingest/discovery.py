"""Discovery of the photographs in source directories, with their labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn, TypedDict

from ..runtime.errors import UserError
from ..runtime.logging import log_info
from .file_listing import FileListing, list_files
from .filename_rules import get_directory_names
from .grade_scales import GradeScale
from .label_tables import LabelTable
from .records import Rejection, SourceRecord
from .resolution import LabelOptions, Resolution, SubsetResolver, resolve_official_splits
from .table_discovery import TableFinder, describe_tables

# A data set with this many labels is expected to contain every grade by itself.
_MIN_REPRESENTATIVE_LABEL_COUNT = 100
_MAX_LISTED_NAMES = 12
_ULTRA_WIDEFIELD = re.compile(r"(?i)(?:uwf|ultra.?wide.?field)(?![a-z])")


class ProvenanceCounts(TypedDict):
    """The number of usable photographs for each source of grades, patients and splits."""

    grades: dict[str, int]
    patients: dict[str, int]
    splits: dict[str, int]


@dataclass(frozen=True)
class Discovery:
    """What the sources contain, before their photographs are decoded.

    Attributes:
        records: Every photograph, once, in a fixed order.
        skipped: Other images, and absent files that tables name, with the reason.
        provenance: Where the grades, patients and splits came from.
    """

    records: list[SourceRecord]
    skipped: dict[Path, Rejection]
    provenance: ProvenanceCounts


def discover_records(sources: Sequence[Path], labels: Path | None = None) -> list[SourceRecord]:
    """Return the photographs below `sources`, for callers that do not rely on the grade scale."""
    return discover_sources(sources, LabelOptions(labels), check_scale=False).records


def discover_sources(
    sources: Sequence[Path], options: LabelOptions, check_scale: bool = True
) -> Discovery:
    """Find every photograph below `sources` and resolve its metadata.

    Args:
        sources: Directories.
        options: The user's options for labels.
        check_scale: Whether to stop at labels that may not be ICDR grades.

    Raises:
        UserError: A source has no labelled photograph, or its labels are invalid or ambiguous.
    """
    if options.labels and not options.labels.is_file():
        raise UserError(f"There is no label table at {options.labels}; check --labels.")
    listings = {source: list_files(source) for source in sources}
    finder = TableFinder(options)
    skipped = finder.skipped
    for source, listing in listings.items():
        skipped |= _remove_ultra_widefield(source, listing)
    resolvers = [SubsetResolver(s, finder.matches, options) for s in finder.find_subsets(listings)]
    by_path = {item.record.path: item for resolver in resolvers for item in resolver.resolve()}
    for resolver in resolvers:
        skipped |= resolver.skipped
    has_pairs = any(item.record.vessel_annotation for item in by_path.values())
    for source, listing in listings.items():
        items = [by_path[image] for image in listing.images if image in by_path]
        if any(item.record.rejection_reason is None for item in items):
            continue
        tables = [t for t in finder.tables if options.labels or t.path.is_relative_to(source)]
        is_unlabelled = len(items) == len(listing.images) and not any(
            table.grade_column or len(table.headers) > 2 for table in tables
        )
        if not (items and is_unlabelled and (has_pairs or options.keep_unlabelled)):
            _raise_unlabelled_source(source, listing, tables, skipped, options.table.scale)
        log_info(f"{source} has neither grades nor masks; its images will be model-labelled.")
        by_path |= {
            item.record.path: item._replace(record=replace(item.record, rejection_reason=None))
            for item in items
        }
    if check_scale:
        _check_grade_scales(resolvers)
    resolutions = resolve_official_splits([by_path[path] for path in sorted(by_path)])
    provenance = _count_provenance(resolutions)
    if options.patient_pattern and "--patient-pattern" not in provenance["patients"]:
        raise UserError(
            f"--patient-pattern {options.patient_pattern.pattern!r} matches no photograph, such as "
            f"{resolutions[0].record.path}; correct it."
        )
    return Discovery([item.record for item in resolutions], skipped, provenance)


def _remove_ultra_widefield(source: Path, listing: FileListing) -> dict[Path, Rejection]:
    """Remove directories of ultra-widefield scans, which DeepDRiD ships beside its photographs."""

    def is_widefield(path: Path) -> bool:
        return any(map(_ULTRA_WIDEFIELD.match, get_directory_names(source, path)))

    scans = list(filter(is_widefield, listing.images))
    if len(scans) in (0, len(listing.images)):
        return {}
    listing.images = [image for image in listing.images if not is_widefield(image)]
    listing.tables = [table for table in listing.tables if not is_widefield(table)]
    return dict.fromkeys(scans, Rejection("ultra_widefield", "its directory is named so"))


def _check_grade_scales(resolvers: Sequence[SubsetResolver]) -> None:
    """Check each data set's labels. Small tables with the same column are checked together."""
    label_counts: Counter[Path] = Counter()
    for resolver in resolvers:
        label_counts[resolver.subset.root] += sum(map(Counter.total, resolver.labels.values()))
    groups = defaultdict(list)
    for resolver in resolvers:
        subset = resolver.subset
        is_large = label_counts[subset.root] >= _MIN_REPRESENTATIVE_LABEL_COUNT
        for column in resolver.labels:
            root = subset.root if is_large or resolver.dataset else subset.source_root
            groups[root, column].append(resolver)
    for (root, column), members in groups.items():
        tables = (table for table in members[0].subset.grade_tables if table.grade_column == column)
        location = next((table.path for table in tables), root)
        labels = {label for resolver in members for label in resolver.labels[column]}
        members[0].scale.check_unambiguous(labels, f"The labels in the {column} of {location}")


def _count_provenance(resolutions: Sequence[Resolution]) -> ProvenanceCounts:
    usable = [item.provenance for item in resolutions if not item.record.rejection_reason]
    return ProvenanceCounts(
        grades=dict(Counter(item.grade or "none" for item in usable)),
        patients=dict(Counter(item.patient or "none" for item in usable)),
        splits=dict(Counter(item.split or "automatic" for item in usable)),
    )


def _raise_unlabelled_source(
    source: Path,
    listing: FileListing,
    tables: list[LabelTable],
    skipped: dict[Path, Rejection],
    scale: GradeScale,
) -> NoReturn:
    def join_names(noun: str, names: Sequence[str]) -> str:
        suffix = ", ..." if len(names) > _MAX_LISTED_NAMES else ""
        listed = ", ".join(map(repr, names[:_MAX_LISTED_NAMES]))
        return f"the {noun} {listed}{suffix}" if names else f"no {noun}"

    directories = dict.fromkeys("/".join(get_directory_names(source, i)) for i in listing.images)
    findings = [describe_tables(tables), join_names("directories", [*filter(None, directories)])]
    if listing.archives:
        findings.append(join_names("archives, to be unpacked,", [a.name for a in listing.archives]))
    reasons = Counter(skipped[image].reason for image in listing.images if image in skipped)
    if reasons["not_vessels"]:
        findings.append(f"{reasons['not_vessels']:,} masks that show no vessel tree")
    raise UserError(
        f"No image in {source} has a grade or a vessel mask; found {'; '.join(findings)}. Sort the "
        f"images into directories named 0 to {scale.classes.max_grade}, pass a table that names "
        "them as `prepare --labels`, select its grade column with `prepare --grade-column`, name "
        f"masks after their images, or {scale.remedy}."
    )
