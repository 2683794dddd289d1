"""Assignment of a source's images to the tables that describe them."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..runtime.errors import UserError
from ..runtime.logging import log_info, track_progress
from .file_listing import FileListing
from .filename_rules import get_dataset_root, normalize_name
from .label_tables import LabelTable, read_label_tables
from .records import Rejection
from .resolution import LabelOptions, Subset, TableMatch
from .row_matching import ImageIndex


class TableFinder:
    """Reads tables and matches their rows to images.

    Attributes:
        tables: Every table that was read.
        matches: The rows that describe each image.
        skipped: Files that a table names but that are absent or are no images.
    """

    def __init__(self, options: LabelOptions) -> None:
        self.options = options
        self.tables: list[LabelTable] = []
        self.matches: dict[Path, list[TableMatch]] = defaultdict(list)
        self.skipped: dict[Path, Rejection] = {}
        self._other_files: dict[str, Path] = {}

    def find_subsets(self, listings: Mapping[Path, FileListing]) -> list[Subset]:
        """Divide the images of each source in `listings` among its tables.

        Raises:
            UserError: A table is unreadable or ambiguous, or lacks a column that was selected.
        """
        other_files = (path for listing in listings.values() for path in listing.other_files)
        self._other_files = {normalize_name(path.name): path for path in other_files}
        subsets = [self._apply_labels(self.options.labels, listings)] if self.options.labels else []
        for source, listing in listings.items():
            source_subsets = self._apply_tables(source, listing)
            if not self.options.labels:
                source_root = get_dataset_root(source, list(listings))
                subsets += [replace(subset, source_root=source_root) for subset in source_subsets]
        directories = [subset.directory for subset in subsets]
        for subset in subsets:
            subset.root = get_dataset_root(subset.directory, directories)
        self._check_selected_columns()
        return subsets

    def _apply_labels(self, path: Path, listings: Mapping[Path, FileListing]) -> Subset:
        """Match the table of `--labels` to the images of all sources."""
        directory = Path(os.path.commonpath(list(listings)))
        root = get_dataset_root(directory)
        images = sorted({image for listing in listings.values() for image in listing.images})
        index = ImageIndex(root, images)
        tables = read_label_tables(path, self.options.table, index.has_name)
        self.tables += tables
        self._check_selected_columns(("--grade-column",))
        if not any(table.grade_column and table.rows for table in tables):
            raise UserError(
                f"{path} has no image and grade columns among {describe_tables(tables)}; name them "
                "'image' and 'grade', or select the grade's with `prepare --grade-column`."
            )
        grade_tables = [t for t in tables if self._match_table(t, index, index) and t.grade_column]
        if not grade_tables:
            raise UserError(
                f"No row of {path} names a file such as {images[0].name}; correct its image "
                "column, or drop --labels."
            )
        return Subset(directory, root, root, images, grade_tables)

    def _apply_tables(self, source: Path, listing: FileListing) -> list[Subset]:
        """Give each image to the nearest grade tables, so that data sets may share file names."""
        images_by_directory = _group_by_ancestors(source, listing.images)
        paths_by_directory = defaultdict(list)
        for path in listing.tables:
            if not (self.options.labels and path.samefile(self.options.labels)):
                directory = next(parent for parent in path.parents if parent in images_by_directory)
                paths_by_directory[directory].append(path)
        subsets: list[Subset] = []
        assigned: set[Path] = set()
        directories = sorted(paths_by_directory, key=lambda path: -len(path.parts))
        with track_progress("Reading tables") as update_progress:
            for count, directory in enumerate(directories, 1):
                images, root = images_by_directory[directory], get_dataset_root(directory)
                unassigned = [image for image in images if image not in assigned]
                index = ImageIndex(root, images)
                own_index = index if unassigned == images else ImageIndex(root, unassigned)
                grade_tables = []
                for path in paths_by_directory[directory]:
                    for table in self._read_tables(path, index):
                        if not table.grade_column:
                            self._match_table(table, index, index)
                        elif self._match_table(table, own_index, index):
                            grade_tables.append(table)
                        elif table.rows:
                            log_info(f"No row of {path} names an image here, so it is not used")
                if grade_tables:
                    subsets.append(Subset(directory, root, source, unassigned, grade_tables))
                    assigned.update(unassigned)
                update_progress(count, len(directories))
        if remaining := [image for image in listing.images if image not in assigned]:
            subsets.append(Subset(source, source, source, remaining, []))
        return subsets

    def _read_tables(self, path: Path, index: ImageIndex) -> list[LabelTable]:
        """Read a table inside a source. Beside `--labels`, it can only give patients."""
        options = self.options
        read_grades = not options.labels and options.grades_from in (None, "tables")
        table_options = replace(options.table, read_grades=read_grades)
        try:
            tables = read_label_tables(path, table_options, index.has_name)
        except UserError as error:
            if read_grades and path.suffix.lower() != ".txt":  # Most text files are prose.
                raise
            log_info(f"Skipping a table: {error}")
            return []
        if options.labels:
            tables = [
                replace(table, rows=[row._replace(split=None) for row in table.rows])
                for table in tables
                if table.patient_column
            ]
        self.tables += tables
        return tables

    def _match_table(self, table: LabelTable, index: ImageIndex, full_index: ImageIndex) -> bool:
        """Record the rows that match `index`, and return whether there are any."""
        images_by_row = index.match_rows(table) if table.rows else []
        if not any(images_by_row):
            return False
        for row, images in zip(table.rows, images_by_row, strict=True):
            for image in images:
                self.matches[image].append(TableMatch(table, row))
            if images or not table.grade_column or not row.image or full_index.has_name(row.image):
                continue
            location = f"line {row.line_number} of {table.name} names it"
            if path := self._other_files.get(normalize_name(row.image.rpartition("/")[2])):
                self.skipped[path] = Rejection("unreadable", f"{location}, but it is no image")
            else:
                path = table.path.absolute().parent / row.image.lstrip("/")
                self.skipped[path] = Rejection("missing_file", location)
        return True

    def _check_selected_columns(
        self, options: Sequence[str] = ("--grade-column", "--patient-column")
    ) -> None:
        selected = self.options.table
        for option, column, is_found in (
            ("--grade-column", selected.grade_column, any(t.grade_column for t in self.tables)),
            (
                "--patient-column",
                selected.patient_column,
                any(table.patient_column and table.rows for table in self.tables),
            ),
        ):
            if option in options and column and not is_found:
                raise UserError(
                    f"{option} {column!r} matches no column; found {describe_tables(self.tables)}."
                )


def describe_tables(tables: Sequence[LabelTable], max_count: int = 12) -> str:
    """Return the names and columns of the first `max_count` `tables`, for an error message."""
    descriptions = [
        f"{table.name} (columns {', '.join(repr(h[:40]) for h in table.headers[:30] if h)})"
        for table in tables[:max_count]
    ]
    return ", ".join(descriptions) or "no tables"


def _group_by_ancestors(source: Path, images: Sequence[Path]) -> dict[Path, list[Path]]:
    """Return the images at any depth below each directory of `source`."""
    images_by_parent = defaultdict(list)
    images_by_directory: dict[Path, list[Path]] = defaultdict(list)
    for image in images:
        images_by_parent[image.parts[len(source.parts) : -1]].append(image)
    for names, members in images_by_parent.items():
        for depth in range(len(names) + 1):
            images_by_directory[source.joinpath(*names[:depth])] += members
    return dict(images_by_directory)
