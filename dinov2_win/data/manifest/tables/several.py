"""Several tables that speak of the same images: the files in a folder, or the sheets of a workbook."""

from collections.abc import Hashable, Sequence

from dinov2_win.config.schema import Data
from dinov2_win.data.manifest.layout import are_splits, split_in_name
from dinov2_win.data.manifest.manifest import NONE
from dinov2_win.data.manifest.origin import Origin
from dinov2_win.data.manifest.tables.content import TableContent


def share_out_columns(tables: Sequence[TableContent], images: Sequence[set[Hashable]]) -> None:
    """Where one table has the labels and another has further facts, neither is asked for what the other holds.

    `images` has those that each table speaks of.
    """
    labeled = set().union(*(own for table, own in zip(tables, images, strict=True) if table.has_sure_labels))
    grouped = set().union(*(own for table, own in zip(tables, images, strict=True) if table.group_keys))
    for table, own in zip(tables, images, strict=True):
        if not table.has_sure_labels and not labeled.isdisjoint(own):
            table.forget_labels()
        if not table.group_keys and grouped.issuperset(own):
            table.drop_questions("group")


def take_names_for_splits(tables: Sequence[TableContent], settings: Data) -> None:
    """Let `train.csv` beside `test.csv` be splits, and sheets of such names, unless a column has others."""
    splits = [split_in_name(content.table.stem) for content in tables]
    if settings.split_column == NONE or not are_splits(set(splits)) or any(content.splits for content in tables):
        return
    for content, split in zip(tables, splits, strict=True):
        if split:
            content.splits = [split] * len(content.cells)
            content.origins["split"] = Origin("the names of the tables")
