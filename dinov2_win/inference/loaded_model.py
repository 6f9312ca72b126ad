"""A model that stays loaded in the caller's process, and says what `predict` would."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
import torch
from PIL import Image

from dinov2_win.config import Config, with_values
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.datasets.pieces import cut_into_pieces
from dinov2_win.data.images.decoding import decode
from dinov2_win.data.images.formats import read_scan_facts
from dinov2_win.data.images.image_ref import ImageRef, UnreadableImage
from dinov2_win.data.loading.availability import read_patiently
from dinov2_win.data.transforms.preprocessing import AnyImage, as_ref
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation.answers import ImageHead
from dinov2_win.evaluation.features import FeatureExtractor, Features, Resources
from dinov2_win.evaluation.fitting.anomalies import AnomalyDetector, heat_map
from dinov2_win.evaluation.segmentation.segmenters import Segmenter, likeliest
from dinov2_win.evaluation.stored_model import StoredModel
from dinov2_win.inference.inputs import warn_of_stretching
from dinov2_win.inference.records import Prediction
from dinov2_win.inference.scenes import Scene
from dinov2_win.storage.evaluation_folder import locate_predictor
from dinov2_win.system import hardware


class _GivenImages(Dataset):
    def __init__(self, refs: Sequence[ImageRef]) -> None:
        super().__init__("the images", len(refs))
        self._refs = refs

    def ref(self, index: int) -> ImageRef:
        return self._refs[index]

    def file_name(self, index: int) -> str:
        return self._refs[index].name


class Model:
    """`task` says what it does, and `classes` names its classes or tags. Those of a mask go by their positions."""

    def __init__(self, name: str | os.PathLike[str], device: str | torch.device | None = None) -> None:
        stored = StoredModel.load(locate_predictor(os.fspath(name)))
        self.task = stored.task
        self.classes = stored.classes
        self._stored = stored
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        dist_ctx = DistContext(device)
        config = with_values(Config(), stored.settings | {"data.cache_gb": 0})
        resources = Resources(hardware.DTYPES[dist_ctx.precision(config.train.precision)])
        self._extractor = FeatureExtractor(dist_ctx, stored.backbone, resources, config.data)

    @torch.no_grad()
    def predict(self, images: AnyImage | Iterable[AnyImage]) -> list[Prediction]:
        """Return a prediction for each file, Pillow image or array [H, W, C], or for each of their tiles or frames.

        An image that cannot be used raises `UserError`.
        """
        is_one = isinstance(images, str) or (isinstance(images, np.ndarray | torch.Tensor) and images.ndim < 4)
        listed = images if isinstance(images, Iterable) and not is_one else [images]
        refs = [self._as_it_was_fitted(as_ref(image, str(position))) for position, image in enumerate(listed)]
        if not refs:
            return []
        settings = self._extractor.limits
        channels = self._extractor.decoding.channels
        frames = np.array([self._frames_of(ref) for ref in refs])
        pieces = dataclasses.replace(settings, tile_size=0) if self._stored.legend else settings  # Masks stay whole.
        dataset = cut_into_pieces(_GivenImages(refs), frames, pieces, channels, keeps_every_file=True)
        warn_of_stretching(self._stored.backbone, dataset, settings)
        if self._stored.legend:
            return [self._segment(dataset, index) for index in range(len(dataset))]
        return self._label(dataset)

    def _as_it_was_fitted(self, ref: ImageRef) -> ImageRef:
        """Programs hold 8-bit images in many types. For a model that knows no others, these keep their level."""
        pixels = ref.pixels
        preprocessing = self._extractor.preprocessing
        if pixels is None:
            return ref
        may_hold_8_bits = pixels.dtype != np.uint8 and not preprocessing.knows_deep_images
        if may_hold_8_bits and pixels.min() >= 0 and pixels.max() <= 255:
            are_shares = pixels.dtype.kind == "f" and pixels.max() <= 1
            pixels = (pixels * 255 if are_shares else pixels).round().astype(np.uint8)
        has_opacity = pixels.dtype == np.uint8 and pixels.shape[2:] == (4,) and len(preprocessing.mean) != 4
        return as_ref(Image.fromarray(pixels) if has_opacity else pixels, ref.name)

    def _frames_of(self, ref: ImageRef) -> int:
        if ref.path and not os.path.isfile(ref.path):
            raise UserError(f"{ref.name} is not a file. For a folder, use `api.predict`.")
        try:
            facts = read_scan_facts(ref, self._extractor.decoding.channels)
        except UnreadableImage as error:
            raise _unusable(ref, error) from error
        return max(facts.frames, 1) if self._extractor.limits.stack_slices or facts.series else 1

    def _label(self, dataset: Dataset) -> list[Prediction]:
        extractor = self._extractor
        head = cast(ImageHead, self._stored.head)
        size = extractor.resources.batch_size
        batches = np.split(np.arange(len(dataset)), range(size, len(dataset), size))
        jobs = (extractor.job(dataset, indices) for indices in batches)
        encoded = extractor.stream(jobs, min(size, len(dataset)), 0, head.kind, to_host=True)
        predictions = []
        for indices, batch in zip(batches, encoded, strict=True):
            if batch.skipped:
                name, reason = next(iter(batch.skipped.items()))
                raise UserError(f"Cannot use the image {name}: {reason}.")
            extractor.check_finite(batch.values)
            heat_maps: Sequence[np.ndarray | None] = [None] * len(indices)
            if isinstance(head, AnomalyDetector):
                patch_scores = head.patch_scores(batch.values, extractor.dist_ctx.device)
                answers = head.answers_to(patch_scores)
                heat_maps = [heat_map(own, extractor.preprocessing.image_size) for own in patch_scores]
            else:
                features = Features(batch.values, indices, batch.digests)
                answers = head.answers(features, self.classes, extractor.dist_ctx.device)
            for row, index in enumerate(indices.tolist()):
                columns = {name: column[row] for name, column in answers.columns.items()}
                others = {"position": dataset.position(index) or None, "heat_map": heat_maps[row]}
                predictions.append(Prediction.of(dataset.file_name(index), answers.labels[row], columns, **others))
        return predictions

    def _segment(self, dataset: Dataset, index: int) -> Prediction:
        extractor = self._extractor
        segmenter = cast(Segmenter, self._stored.head)
        ref = dataset.ref(index)

        def segment() -> np.ndarray:
            scene = Scene(ref, extractor.limits, extractor.decoding.channels)
            if scene.needs_bands:
                return np.concatenate(list(scene.bands(extractor, segmenter)))
            pixels = decode(ref, extractor.decoding)
            return likeliest(segmenter.class_scores(extractor, pixels), pixels.shape[:2])

        try:
            mask = read_patiently(segment, extractor.limits.wait_seconds)
        except UnreadableImage as error:
            raise _unusable(ref, error) from error
        return Prediction(dataset.file_name(index), mask=mask, position=dataset.position(index) or None)


def _unusable(ref: ImageRef, error: UnreadableImage) -> UserError:
    return UserError(f"Cannot use the image {ref.name}: {error}.")
