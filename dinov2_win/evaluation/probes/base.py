"""What a probe offers. `evaluate` and a run's validation know none but through this."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from dinov2_win.config.flags import flag
from dinov2_win.data.manifest.request import DataRequest

if TYPE_CHECKING:
    from dinov2_win.evaluation.features import FeatureExtractor
    from dinov2_win.evaluation.stored_model import Head


class Fitted(NamedTuple):
    """What a probe has learned."""

    head: Head
    details: dict[str, Any]  # for results.json
    remark: str = ""  # to follow the score, such as "at k = 1"
    smaller: Sequence[tuple[int, Head]] = ()  # heads that have learned from only so many of the images


@dataclass(frozen=True, kw_only=True)
class Probe(ABC):
    """Its fields are its options. Those that are declared by `flag` are flags of `evaluate`."""

    name: ClassVar[str]  # on the command line, and in the names of files
    title: ClassVar[str]
    other_names: ClassVar[tuple[str, ...]] = ()
    sees_whole_images: ClassVar[bool] = False  # and not their central crops

    @classmethod
    def own_heads(cls) -> tuple[type, ...]:
        """Return any classes of head that it brings along, so that `predict` can load them."""
        return ()

    def data_request(self, request: DataRequest) -> DataRequest:
        """Ask for whatever it needs besides labeled images. With masks, its task is to segment."""
        return request

    @abstractmethod
    def fit(self, task: Any, extractor: FeatureExtractor, folder: Path) -> Fitted:
        """Learn from the task's training images. Any progress may be saved in `folder`. All ranks call this."""


def quick_flag() -> Any:
    """Return the option by which a probe saves most of its time."""
    return flag(False, "train on features that are computed once; for segmentation, use patch k-NN")


def choose_on_val_flag() -> Any:
    """Return the option by which a probe's settings are chosen as in the paper."""
    about = "choose the best classifier, or C, on the scored images, as the paper does; that flatters them"
    return flag(False, about, "--choose-on-val", "--finetune-on-val")
