"""What each rank does for `predict`: label images, or write their masks, with an evaluation's model."""

import logging
from pathlib import Path

import numpy as np

from dinov2_win.config import defaults, flatten, with_values
from dinov2_win.data.datasets.opening import open_dataset
from dinov2_win.data.datasets.pieces import BLANK_TILES
from dinov2_win.distributed.agreement import failing_together
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation import image_tables
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.options import PredictOptions
from dinov2_win.evaluation.predictors import KnnPredictor, LinearPredictor, Ranking
from dinov2_win.evaluation.segmentation.inference import write_masks
from dinov2_win.evaluation.setup import resources_for, with_image_settings
from dinov2_win.evaluation.stored_model import StoredModel
from dinov2_win.system import files

log = logging.getLogger(__name__)


def write_predictions(dist_ctx: DistContext, options: PredictOptions, model_path: Path) -> None:
    """Predict on all ranks, and write a CSV file of labels or a folder of masks."""
    model = StoredModel.load(model_path)
    given = flatten(options.config)
    usual = defaults()
    inherited = {key: value for key, value in model.settings.items() if given[key] == usual[key]}
    config = with_values(options.config, inherited)
    backbone = with_image_settings(model.backbone, config)
    dataset = open_dataset(options.data, config.data, backbone.arch.in_chans)
    if blank := dataset.left_out[BLANK_TILES]:
        log.warning("Leaving out %d %s. data.min_tile_contrast=0 keeps the blank ones.", blank, BLANK_TILES)
    extractor = FeatureExtractor(dist_ctx, backbone, resources_for(dist_ctx, config, options.batch_size), config.data)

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
