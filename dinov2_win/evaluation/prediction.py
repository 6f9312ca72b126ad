"""What each rank does for `predict`: label images, or write their masks, with an evaluation's model."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from dinov2_win.data.datasets.opening import open_dataset
from dinov2_win.distributed.agreement import failing_together
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation import image_tables
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.options import PredictOptions
from dinov2_win.evaluation.predictors import KnnPredictor, LinearPredictor, Ranking
from dinov2_win.evaluation.segmentation.inference import write_masks
from dinov2_win.evaluation.setup import resources_for
from dinov2_win.evaluation.stored_model import StoredModel
from dinov2_win.system import files

log = logging.getLogger(__name__)


def write_predictions(dist_ctx: DistContext, options: PredictOptions, model_path: Path) -> None:
    """Predict on all ranks, and write a CSV file of labels or a folder of masks."""
    model = StoredModel.load(model_path)
    settings = dataclasses.replace(options.config.data, tile_size=options.config.data.tile_size or model.tile_size)
    dataset = open_dataset(options.data, settings, model.backbone.arch.in_chans)
    resources = resources_for(dist_ctx, options.config, options.batch_size)
    extractor = FeatureExtractor(dist_ctx, model.backbone, resources, settings)

    head = model.head
    is_csv = options.output.lower().endswith(".csv")
    if not isinstance(head, KnnPredictor | LinearPredictor):
        assert model.legend is not None, "A segmenter is stored with its legend."
        if is_csv:
            raise UserError("This model writes a mask for each image, so --output must be a folder.")
        folder = files.writable_folder(options.output)
        count = write_masks(extractor, head, model.legend, dataset, folder)
        log.info("Wrote %d masks to %s.", count, folder)
        return

    path = files.writable_file(options.output if is_csv else f"{options.output}/predictions.csv", (".csv",))
    rankings = []
    indices = []
    for chunk in extractor.chunks(dataset, np.arange(len(dataset)), head.kind):
        with failing_together(dist_ctx):
            if dist_ctx.is_main:
                rankings.append(head.rank(chunk, dist_ctx.device))
                indices.append(chunk.indices)
    if dist_ctx.is_main:
        image_tables.write_predictions(path, dataset, np.concatenate(indices), Ranking.join(rankings), model.classes)
        log.info("Wrote the labels of %d images to %s.", sum(map(len, indices)), path)
