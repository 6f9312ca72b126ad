"""Settling who learns and who is scored: as the data's owner has, or else by holding out whole groups."""

import dataclasses
import logging

import numpy as np

from dinov2_win.data.listing import reasons
from dinov2_win.data.manifest.groups import SUBFOLDERS, find_groups
from dinov2_win.data.manifest.hold_out import hold_out
from dinov2_win.data.manifest.layout import Split
from dinov2_win.data.manifest.manifest import NO_MASK, NONE, Manifest, Role, numbered
from dinov2_win.data.manifest.memory import Choice, were_seen
from dinov2_win.data.manifest.origin import Origin, in_words
from dinov2_win.data.manifest.request import DataRequest, Purpose
from dinov2_win.data.manifest.targets import ANOMALY, CLASSIFY, SEGMENT, strata
from dinov2_win.errors import UserError
from dinov2_win.system.text import counted

log = logging.getLogger(__name__)

_SELECTION_SHARE = 0.08
_MOST_SELECTED = 500


class Splitter:
    """Gives every used file of a manifest its split, with no group on two sides."""

    def __init__(self, manifest: Manifest, request: DataRequest, choice: Choice | None) -> None:
        self._manifest = manifest
        self._request = request
        self._choice = choice
        self._is_data = manifest.roles == Role.DATA
        self._is_fixed = np.zeros(len(manifest.files), bool)  # by a resumed run's choice
        self._by_masks = request.by_masks
        if request.purpose is Purpose.DESCRIPTION:
            self._by_masks = manifest.task in ("", SEGMENT) and bool((manifest.masks != NO_MASK).any())
        self._has_target = manifest.masks != NO_MASK if self._by_masks else manifest.labels != ""
        if manifest.task == ANOMALY and not manifest.good_label:  # All images are good.
            self._has_target[:] = True
        self._has_classes = not self._by_masks and manifest.task in ("", CLASSIFY)

    def split(self) -> None:
        """Change the manifest."""
        manifest = self._manifest
        request = self._request
        self._follow_given_splits()
        must_hold_out = request.holds_out and not self._scorable_split(self._is_data)
        if request.purpose is Purpose.INSPECTION:
            return
        if self._choice:
            self._follow_choice(self._choice)
        if must_hold_out or (manifest.is_used & (manifest.splits != Split.TRAIN)).any():
            is_scored_apart = request.purpose is Purpose.RUN and bool(request.val_data)
            find_groups(manifest, request.settings, self._by_masks, is_scored_apart)
            if not self._choice:  # A resumed run has settled this.
                manifest.require("group")
        is_seen = self._seen()

        if must_hold_out:
            self._hold_out(Role.DATA, request.settings.val_fraction, is_seen)
        if request.val_data:
            self._score_on_val_data(is_seen)
        else:
            manifest.scored_split = self._scorable_split(self._is_data) or Split.VAL
        if manifest.task == ANOMALY:
            self._keep_anomalies_from_training(has_made_the_split=must_hold_out)
        self._separate()
        self._count_overlap(is_seen)

    def _follow_given_splits(self) -> None:
        """Of a source that is given to be scored, its own validation split is taken, or else all of it."""
        manifest = self._manifest
        splits = manifest.splits
        if self._request.settings.split_column == NONE:
            splits[:] = Split.NONE
            manifest.origins.pop("split", None)
        splits[manifest.is_used & (splits == Split.NONE)] = Split.TRAIN
        if not manifest.is_learned.any():  # If nothing else is there, these must be what the user wants.
            splits[self._is_data & manifest.is_used] = Split.TRAIN

        for role in np.unique(manifest.roles[~self._is_data]).tolist():
            is_own = (manifest.roles == role) & manifest.is_used
            order = (Split.VAL, Split.TEST) if role < Role.TEST else (Split.TEST, Split.VAL)
            scored_split = self._scorable_split(is_own, order)
            is_scored = is_own & (splits == scored_split) if scored_split else is_own
            is_spare = is_own & ~is_scored
            if role == Role.VAL:  # A run's score has the training split vote.
                is_spare &= splits == Split.VAL if self._request.purpose is Purpose.RUN else splits != Split.TEST
            manifest.leave_out(is_spare, reasons.OTHER_SPLIT)
            splits[is_scored] = Split.TRAIN if role == Role.SELECTION else order[0]

    def _follow_choice(self, choice: Choice) -> None:
        """A resumed run keeps to what it began with, whatever we would make of its files today."""
        manifest = self._manifest
        candidates = np.flatnonzero(self._is_data & (manifest.left_out != reasons.FILTERED)).tolist()
        rows = {manifest.files.name(row): row for row in candidates}
        trained, held_out, passed_over = (
            np.array([rows[name] for name in names if name in rows], int) for names in choice
        )
        manifest.leave_out(passed_over[manifest.splits[passed_over] == Split.TRAIN], reasons.NOT_IN_THIS_RUN)
        manifest.splits[held_out] = Split.VAL
        manifest.splits[trained] = Split.TRAIN
        manifest.left_out[trained] = ""
        self._is_fixed[np.concatenate([trained, held_out])] = True

    def _scorable_split(self, among: np.ndarray, order: tuple[Split, ...] = (Split.VAL, Split.TEST)) -> Split:
        splits = self._manifest.splits[among & self._manifest.is_used & self._has_target]
        return next((split for split in order if split in splits), Split.NONE)

    def _seen(self) -> np.ndarray:
        """Return whether a model in question has trained on each file that could be scored."""
        manifest = self._manifest
        is_seen = self._is_fixed & manifest.is_learned
        may_be_scored = self._request.holds_out or (manifest.splits > Split.TRAIN).any()
        if self._request.seen is not None and may_be_scored:
            is_grouped_with_target = manifest.in_group_with(self._has_target & manifest.is_used)
            rows = np.flatnonzero(is_grouped_with_target & manifest.is_used)
            is_seen[rows] |= were_seen(manifest.files, rows, self._request.seen)
        return manifest.in_group_with(is_seen)

    def _hold_out(self, role: Role, fraction: float, is_seen: np.ndarray) -> None:
        manifest = self._manifest
        is_own = manifest.is_in(Split.TRAIN, role)
        was_held_out = manifest.is_in(Split.VAL, role) & self._is_fixed
        manifest.leave_out(manifest.is_in(Split.VAL, role) & ~self._is_fixed, reasons.OTHER_SPLIT)
        is_candidate = is_own & self._has_target & ~manifest.in_group_with(self._is_fixed)
        rows = np.flatnonzero(is_candidate & ~self._is_anomaly())
        classes, labels = numbered(strata(manifest.labels[rows], SEGMENT if self._by_masks else manifest.task))
        is_held_out = was_held_out
        if len(rows) and (len(classes) > 1 or not self._has_classes):
            names = map(manifest.files.name, rows.tolist())
            is_held_out[rows] = hold_out(names, labels, manifest.groups[rows], fraction, is_seen[rows])

        if is_held_out.any():
            manifest.is_split_by_us = True
            manifest.splits[is_own & manifest.in_group_with(is_held_out) & ~self._is_fixed] = Split.VAL
            among = ", among the images that the model has not trained on" if is_seen[rows].any() else ""
            kept_to = among if not is_seen[is_held_out].any() else ""
            at_most = "up to " if kept_to else ""
            of_each = " of each class" if self._has_classes else ""
            manifest.note("split", Origin(f"holding out {at_most}{fraction:.0%}{of_each}{kept_to}"))
        elif self._request.purpose is Purpose.DESCRIPTION:
            log.info("It can be trained on, but not scored on: %s", self._cannot_split(rows, classes))
        elif not self._choice:
            raise self._cannot_split(rows, classes)

    def _cannot_split(self, rows: np.ndarray, classes: list[str]) -> UserError:
        manifest = self._manifest
        description = manifest.files.description
        if self._has_classes and len(classes) < 2:
            return too_few_classes(description, len(classes))
        if len(rows) == 1:
            return UserError(
                f"{description} has one labeled file, whose tiles all stay on one side of a split. Give another as "
                "--val-data, or cut it into several."
            )
        if len(np.unique(manifest.groups[rows])) == len(rows):
            return UserError(f"{description} is too small to split: it needs two images in a class.")
        origins = in_words(manifest.origins["group"])
        return UserError(
            f"{description} cannot be split, since each class is a single group, by {origins}. A score needs two "
            f"independent groups in a class. If these are no groups, pass --group-column {NONE}."
        )

    def _score_on_val_data(self, is_seen: np.ndarray) -> None:
        manifest = self._manifest
        manifest.leave_out(manifest.is_in(Split.VAL, Role.DATA), reasons.OTHER_SPLIT)
        lacks_voters = not (manifest.is_in(Split.TRAIN, Role.VAL) & self._has_target).any()
        if self._request.purpose is Purpose.RUN and self._by_masks and lacks_voters:
            manifest.splits[manifest.is_in(Split.VAL, Role.VAL)] = Split.TRAIN
            self._hold_out(Role.VAL, 0.5, is_seen)

    def _is_anomaly(self) -> np.ndarray:
        manifest = self._manifest
        return self._has_target & (manifest.labels != manifest.good_label) & (manifest.task == ANOMALY)

    def _keep_anomalies_from_training(self, has_made_the_split: bool) -> None:
        """Only good images are learned from. Where the split is ours, the others can all be scored."""
        manifest = self._manifest
        is_good = self._has_target & ~self._is_anomaly()
        if has_made_the_split:
            manifest.splits[manifest.is_learned & self._is_anomaly()] = Split.VAL
        manifest.leave_out(manifest.is_learned & ~is_good, reasons.NOT_KNOWN_AS_GOOD)

    def _separate(self) -> None:
        """Where the user's own split divides a group, the validation side stays."""
        manifest = self._manifest
        is_val = manifest.is_used & (manifest.splits == Split.VAL) & (self._is_data | self._has_target)
        is_test = manifest.is_used & (manifest.splits == Split.TEST)
        is_training = manifest.is_used & (manifest.splits == Split.TRAIN)
        is_divided = is_training & manifest.in_group_with(is_val | is_test) & ~self._is_fixed
        self._check_separable(is_divided, is_training)
        is_divided |= is_test & (manifest.roles <= Role.VAL) & manifest.in_group_with(is_val)
        manifest.leave_out(is_divided, reasons.SHARES_GROUP)
        if is_divided.any():
            log.warning(
                "Leaving out %s for being held out too, or in a group with a held-out image, such as %s.",
                counted(np.count_nonzero(is_divided), "image"),
                manifest.files.name(int(is_divided.argmax())),
            )

    def _check_separable(self, is_divided: np.ndarray, is_training: np.ndarray) -> None:
        manifest = self._manifest
        is_learned = is_training & self._is_data
        share = is_divided[is_learned].mean() if is_learned.any() else 0
        origins = manifest.origins.get("group", [])
        if share < 1 and not (share > 0.5 and Origin(SUBFOLDERS) in origins):
            return
        raise UserError(
            f"In {manifest.files.description}, {share:.0%} of the training images share a group with held-out ones, by "
            f"{in_words(origins)}. If they do belong together, give the images as one dataset, with --split-column "
            f"{NONE} if it has splits, and whole groups are held out. If names are only used again, pass "
            f"--group-column {NONE}."
        )

    def _count_overlap(self, is_seen: np.ndarray) -> None:
        manifest = self._manifest
        is_tested = manifest.is_used & (manifest.roles >= Role.TEST)
        is_scored = (manifest.is_scored | is_tested) & self._has_target
        if count := np.count_nonzero(is_scored & is_seen):
            example = manifest.files.name(int((is_scored & is_seen).argmax()))
            manifest.overlap = (
                f"The model has trained on {count:,} of the {np.count_nonzero(is_scored):,} files that it is scored "
                f"on, or on others of their groups, such as {example}. That overlap flatters the score."
            )
            log.warning("%s", manifest.overlap)


def too_few_classes(description: str, count: int) -> UserError:
    """Return the error for a dataset that was to have labels."""
    return UserError(
        f"{description} needs a subfolder of images for each class, or in a table a column of labels (--label-column), "
        f"and it has {counted(count, 'class', 'classes') if count else 'no classes'}."
    )


def selection_of(manifest: Manifest) -> Manifest:
    """Return a manifest that is scored on a few of this one's training images, and learns from the others."""
    has_target = manifest.masks != NO_MASK if manifest.task == SEGMENT else manifest.labels != ""
    rows = np.flatnonzero(manifest.is_learned & has_target)
    _, labels = numbered(strata(manifest.labels[rows], manifest.task))
    share = min(_SELECTION_SHARE, _MOST_SELECTED / len(rows))
    is_selected = hold_out(map(manifest.files.name, rows.tolist()), labels, manifest.groups[rows], share)
    if not is_selected.any():
        raise UserError(
            f"{manifest.files.description} has too few training images for --train-backbone, which sets some aside."
        )
    splits = manifest.splits.copy()
    splits[rows[is_selected]] = Split.VAL
    origin = Origin(f"setting {share:.0%} of the training images aside, to choose a model by")
    origins = manifest.origins | {"split": [origin]}
    selection = dataclasses.replace(manifest, splits=splits, scored_split=Split.VAL, origins=origins, overlap="")
    selection.left_out = manifest.left_out.copy()
    selection.leave_out(manifest.splits != Split.TRAIN, reasons.FOR_THE_FINAL_SCORE)
    selection.leave_out(manifest.is_learned & ~has_target, reasons.WITHOUT_A_LABEL)
    return selection
