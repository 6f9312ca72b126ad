"""Several tables that speak of the same images: the files in a folder, or the sheets of a workbook."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Hashable, Sequence

from dinov2_win.config.schema import Data
from dinov2_win.data.manifest.layout import Split, are_splits, split_in_name
from dinov2_win.data.manifest.manifest import NONE
from dinov2_win.data.manifest.origin import Origin
from dinov2_win.data.manifest.tables.content import TableContent

log = logging.getLogger(__name__)


def share_out_columns(tables: Sequence[TableContent], images: Sequence[set[Hashable]]) -> None:
    """Where one table has the labels and another has further facts, neither is asked for what the other holds.

    `images` has those that each table speaks of.
    """
    _excuse_lacking_columns(tables)
    sure = [(table, own) for table, own in zip(tables, images, strict=True) if table.has_sure_labels]
    labeled = set().union(*(own for _, own in sure))
    classes = {label for table, _ in sure for label in table.labels or ()} - {""}
    grouped = set().union(*(own for table, own in zip(tables, images, strict=True) if table.group_keys))
    for table, own in zip(tables, images, strict=True):
        # A guessed column that shares no value with the sure ones holds something else, such as reasons or notes.
        is_of_another_kind = bool(classes and table.labels) and classes.isdisjoint(table.labels or ())
        if not table.has_sure_labels and (is_of_another_kind or not labeled.isdisjoint(own)):
            table.forget_labels()
        if not table.group_keys and grouped.issuperset(own):
            table.drop_questions("group")


def take_names_for_splits(tables: Sequence[TableContent], images: Sequence[set[Hashable]], settings: Data) -> None:
    """Let `train.csv` beside `test.csv` be splits, and sheets of such names, unless a column has others."""
    if settings.split_column == NONE or any(content.splits for content in tables):
        return
    named: list[tuple[TableContent, Split]] = []
    members: dict[Split, set[Hashable]] = defaultdict(set)
    for content, own in zip(tables, images, strict=True):
        if split := split_in_name(content.table.stem):
            named.append((content, split))
            members[split] |= own
    if not are_splits(set(members)):
        return

    splits_overlap = any(not one.isdisjoint(other) for one, other in itertools.combinations(members.values(), 2))
    a_split_recurs = len(named) > len(members)
    if splits_overlap and a_split_recurs:
        names = ", ".join(content.table.stem for content, _ in named[:4])
        log.warning("Tables such as %s split the images in several ways, so none is followed.", names)
        return
    for content, split in named:
        content.splits = [split] * len(content.cells)
        content.origins["split"] = Origin("the names of the tables")


def _excuse_lacking_columns(tables: Sequence[TableContent]) -> None:
    """A column that the user has named need only be in one table."""
    for role in ("label", "split", "group", "mask"):
        lacking = [table for table in tables if role in table.lacking]
        if len(lacking) == len(tables):
            continue
        for table in lacking:
            log.info("No %s is taken from %s, which lacks that column.", role, table.table.name)
            table.drop_questions(role)
