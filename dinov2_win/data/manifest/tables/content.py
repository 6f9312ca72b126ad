"""What a table says of each file that it names."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from dinov2_win.config.schema import Data
from dinov2_win.data.manifest import csv_file
from dinov2_win.data.manifest.layout import Split
from dinov2_win.data.manifest.manifest import NONE, Question
from dinov2_win.data.manifest.origin import Origin
from dinov2_win.data.manifest.tables.columns import (
    check_group_keys,
    find_file_columns,
    find_group_columns,
    find_mask_column,
    read_splits,
    refuse_possible_groups,
)
from dinov2_win.data.manifest.tables.file_finder import AmbiguousName, FileFinder
from dinov2_win.data.manifest.tables.labels import cleaned, read_labels
from dinov2_win.data.manifest.tables.table import NoSuchColumn, Table
from dinov2_win.data.manifest.targets import MULTILABEL, label_of, tags_of
from dinov2_win.errors import UserError
from dinov2_win.system.progress import Ticker
from dinov2_win.system.text import first_few


@dataclass
class TableContent:
    """Each list has an entry for each row. None stands for a column that the table lacks."""

    table: Table
    cells: list[str]  # of the files
    rows_by_name: dict[str, int] = field(default_factory=dict)  # of the files that were found
    missing_rows: list[int] = field(default_factory=list)
    labels: list[str] | None = None
    has_sure_labels: bool = False
    splits: list[Split] | None = None
    masks: list[str] | None = None  # their cells
    left_out: list[str] | None = None
    group_keys: dict[str, list[str]] = field(default_factory=dict)  # by their origin
    origins: dict[str, Origin] = field(default_factory=dict)
    questions: list[Question] = field(default_factory=list)
    lacking: set[str] = field(default_factory=set)  # the roles for which the user has named a column that it lacks

    @property
    def says_more_than_names(self) -> bool:
        """Whether it has any column that we use, or may use, besides that of the files."""
        return bool(self.labels or self.splits or self.masks or self.group_keys or self.questions)

    @contextlib.contextmanager
    def asking_about(self, column: str) -> Iterator[None]:
        """Put off a refusal, since only a command that needs this column has to stop for it."""
        try:
            yield
        except UserError as error:
            self.questions.append(Question(column, str(error)))
            if isinstance(error, NoSuchColumn):
                self.lacking.add(column)

    def drop_questions(self, column: str) -> None:
        """Leave a column to another table."""
        self.questions = [question for question in self.questions if question.column != column]

    def forget_labels(self) -> None:
        """Take no labels from this table."""
        self.labels = None
        self.has_sure_labels = False
        self.origins.pop("label", None)
        self.drop_questions("label")

    def keep_only_groups(self) -> None:
        """Take nothing else from this table."""
        self.forget_labels()
        self.splits = self.masks = None
        self.origins = {"file": self.origins["file"]}
        self.questions = [question for question in self.questions if question.column == "group"]

    def is_settled(self, column: str) -> bool:
        """Return whether there is no question on a column."""
        return all(question.column != column for question in self.questions)


def read_content(table: Table, finder: FileFinder, settings: Data) -> TableContent:
    """Give each column its role, and find the files."""
    content = TableContent(table, table.cells(table.file_column))
    if is_manifest(table):
        _read_manifest_columns(content, settings)
    else:
        _read_columns(content, settings)
    table.forget_cells()
    _find_files(content, finder, joins_labels=settings.task == MULTILABEL)
    return content


def is_manifest(table: Table) -> bool:
    """Return whether `describe` wrote a table. Its user may have edited it since."""
    return csv_file.is_header(table.header)


def _read_columns(content: TableContent, settings: Data) -> None:
    table = content.table
    taken = {table.file_column, *find_file_columns(table)}
    used = {table.file_column}

    def use(role: str, *columns: int, are_one_hot: bool = False) -> None:
        content.origins[role] = Origin.of_columns([table.title(column) for column in columns], are_one_hot)
        taken.update(columns)
        used.update(columns)

    use("file", table.file_column)
    with content.asking_about("mask"):
        if (column := find_mask_column(table, settings.mask_column)) is not None:
            content.masks = table.cells(column)
            use("mask", column)
    with content.asking_about("split"):
        if splits := read_splits(table, settings.split_column):
            content.splits = splits.values
            use("split", splits.column)
    if settings.split_column == NONE:  # What is ignored does not become a label.
        with contextlib.suppress(UserError):
            taken.update(splits.column for splits in filter(None, [read_splits(table, "")]))
        taken.update(table.named(["split"]))

    group_columns = []
    with content.asking_about("group"):
        group_columns = find_group_columns(table, settings.group_column)
    with content.asking_about("label"):
        not_labels = {*taken, *group_columns, *find_group_columns(table, "")}
        labels = read_labels(table, settings.label_column, not_labels, settings.task)
        if labels:
            content.labels = labels.values
            content.has_sure_labels = not labels.is_guessed
        if labels and labels.columns:
            use("label", *labels.columns, are_one_hot=labels.are_one_hot)
    for column in group_columns:
        if column not in used:
            keys = cleaned(table.cells(column))
            content.group_keys[f"the column {table.title(column)}"] = keys
            used.add(column)
            with content.asking_about("group"):
                check_group_keys(table, column, keys)

    unused = [column for column in table.columns if column not in used and any(table.cells(column))]
    if not content.group_keys and not settings.group_column:
        with content.asking_about("group"):
            refuse_possible_groups(table, [column for column in unused if column not in taken], content.labels)
    if unused:
        named = first_few([table.title(column) for column in unused], 10)
        content.origins["file"] = content.origins["file"].followed_by(f", with no use for {named}")


def _read_manifest_columns(content: TableContent, settings: Data) -> None:
    """A manifest is taken at its word: a class may be called `NA`, and an empty cell means none."""
    table = content.table

    def cells(role: str, given: str = "") -> list[str]:
        if given == NONE:
            return [""] * len(table.rows)
        column = table.given(given or role)
        content.origins[role] = Origin.of_columns([table.title(column)])
        return [csv_file.from_cell(cell) for cell in table.cells(column)]

    content.origins["file"] = Origin.of_columns(["file"])
    content.labels = cells("label", settings.label_column)
    content.masks = cells("mask", settings.mask_column)
    content.left_out = cells("left_out")
    content.group_keys["the column group"] = cells("group", settings.group_column)
    if splits := read_splits(table, settings.split_column):
        content.origins["split"] = Origin.of_columns([table.title(splits.column)])
    content.splits = splits.values if splits else [Split.NONE] * len(table.rows)


def _find_files(content: TableContent, finder: FileFinder, joins_labels: bool) -> None:
    table = content.table
    labels = content.labels or [""] * len(content.cells)
    splits = content.splits or [Split.NONE] * len(content.cells)
    split_names = {split: split.name.lower() if split else "" for split in Split}
    ticker = Ticker(f"Reading {table.name}", "rows", len(content.cells))
    for row, (cell, label, split) in enumerate(zip(content.cells, labels, splits, strict=True)):
        ticker.advance()
        if "\n" in cell or "\n" in label:
            raise table.error(row, "a cell goes on over several lines. Is a quote left open?")
        if not cell:
            raise table.error(row, "it names no file.")
        try:
            name = finder.find(cell, likely_folders=(table.stem, split_names[split], label))
        except AmbiguousName as error:
            raise table.error(row, f"{error}.") from None
        if name is None:
            content.missing_rows.append(row)
            continue
        first = content.rows_by_name.setdefault(name, row)
        if joins_labels and labels[first] != label:
            labels[first] = label_of([*tags_of(labels[first]), *tags_of(label)])
        elif labels[first] != label and content.is_settled("label"):
            problem = f"{cell} is labeled {label!r} here, and {labels[first]!r} above."
            advice = f"An image has one class: keep one row, or pass --label-column {NONE} or fit --task {MULTILABEL}."
            content.questions.append(Question("label", str(table.error(row, f"{problem} {advice}"))))
        if splits[first] is not split and content.is_settled("split"):
            error_text = str(table.error(row, f"{cell} is in another split above. Keep one row."))
            content.questions.append(Question("split", error_text))
