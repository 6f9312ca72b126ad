"""What each rank does for `predict`: label images, or write their masks, with an evaluation's model."""

import contextlib
import logging
from pathlib import Path

import numpy as np

from dinov2_win.config.inheritance import inheriting
from dinov2_win.distributed.agreement import failing_together
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation import image_tables
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.inputs import Inputs
from dinov2_win.evaluation.options import PredictOptions
from dinov2_win.evaluation.output_kinds import PREDICTIONS
from dinov2_win.evaluation.predictors import Predictor, Ranking
from dinov2_win.evaluation.segmentation.inference import write_masks
from dinov2_win.evaluation.setup import resources_for, with_image_settings
from dinov2_win.evaluation.stored_model import StoredModel
from dinov2_win.system import files, outputs

log = logging.getLogger(__name__)


def write_predictions(dist_ctx: DistContext, options: PredictOptions, model_path: Path, table: Path) -> None:
    """Predict on all ranks, and write the CSV file `table`. It has labels, or lists the masks in its folder."""
    model = StoredModel.load(model_path)
    head = model.head
    if not isinstance(head, Predictor) and table == files.full_path(options.output):
        raise UserError("This model writes a mask for each image, so --output must be a folder.")
    config = inheriting(options.config, model.settings, options.given, "the model")
    backbone = with_image_settings(model.backbone, config)
    inputs = Inputs(options.data, config.data, backbone.arch.in_chans, output=table.parent)
    extractor = FeatureExtractor(dist_ctx, backbone, resources_for(dist_ctx, config, options.batch_size), config.data)

    folder = files.writable_folder(table.parent)
    with outputs.claimed(table, PREDICTIONS) if dist_ctx.is_main else contextlib.nullcontext():
        if isinstance(head, Predictor):
            _write_labels(extractor, head, model.classes, inputs, table)
        else:
            assert model.legend is not None, "A segmenter is stored with its legend."
            count = write_masks(extractor, head, model.legend, inputs, folder)
            log.info("Wrote %d masks to %s.", count, folder)


def _write_labels(extractor: FeatureExtractor, head: Predictor, classes: list[str], inputs: Inputs, path: Path) -> None:
    dist_ctx = extractor.dist_ctx
    dataset = inputs.images
    rankings = []
    indices = []
    for chunk in extractor.chunks(dataset, np.arange(len(dataset)), head.kind):
        with failing_together(dist_ctx):
            if dist_ctx.is_main:
                rankings.append(head.rank(chunk, dist_ctx.device))
                indices.append(chunk.indices)
    if dist_ctx.is_main:
        done = np.concatenate(indices)
        left_out = inputs.left_out(done, extractor.skipped(dataset))
        image_tables.write_predictions(path, dataset, done, Ranking.join(rankings), classes, left_out=left_out)
        log.info("Wrote the labels of %d images to %s.", len(done), path)
