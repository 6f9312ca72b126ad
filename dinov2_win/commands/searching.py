"""What each rank does for `search`."""

import logging
from pathlib import Path

import torch

from dinov2_win.commands.search import SearchRequest
from dinov2_win.config.inheritance import TILES, Given
from dinov2_win.config.schema import Data
from dinov2_win.data.manifest.csv_file import write_table
from dinov2_win.data.manifest.reading import open_dataset
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation import setup
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.neighbors import Bank, neighbors
from dinov2_win.inference.collection import Collection
from dinov2_win.inference.inputs import Inputs
from dinov2_win.reports.rankings import Entry, Ranking, ranking_page, thumbnail_of
from dinov2_win.storage import findings
from dinov2_win.system import files
from dinov2_win.system.text import counted

log = logging.getLogger(__name__)

_MOST_QUERIES = 100


@setup.within_free_memory
def search(dist_ctx: DistContext, request: SearchRequest, given: Given, folder: Path | None) -> None:
    """Compute the features on all ranks, and have the first list the matches."""
    backbone = setup.load_for_eval(request.weights, given)
    config = setup.with_inherited(given, request.weights, backbone, TILES)
    channels = backbone.arch.in_chans
    # What says how to read the dataset's files and tables does not apply to the queries.
    pieces = {name: getattr(config.data, name) for name in ("tile_size", "stack_slices", "max_pixels")}
    wanted = open_dataset(request.query, Data(**pieces, skip_masks=False), channels)
    if len(wanted) > _MOST_QUERIES:
        raise UserError(f"--query has {len(wanted):,} images, and the limit is {_MOST_QUERIES}.")
    inputs = Inputs(request.data, config.data, channels, output=folder)
    resources = setup.resources_for(dist_ctx, config, request.batch_size)
    backbone = setup.with_range_of(inputs.images, backbone, config.data)
    extractor = FeatureExtractor(dist_ctx, backbone, resources, config.data)
    queries, images = (Collection(own, extractor.features(own)) for own in (wanted, inputs.images))
    if not dist_ctx.is_main:
        return

    rankings = [_matches(queries, row, images, request.top, dist_ctx.device) for row in range(len(queries))]
    for ranking in rankings:
        lines = [f"  {entry.cells['similarity']}  {images.name(entry.rows[0])}" for entry in ranking.entries()]
        log.info("%s:\n%s", ranking.heading, "\n".join(lines))
    if not folder:
        return

    verdict = [f"The images most like {counted(len(queries), 'query', 'queries')}, among {len(images):,}."]
    page = ranking_page("Search", verdict, {"Model": [request.weights]} | inputs.account, rankings, extractor)
    for row, ranking in enumerate(rankings):
        page.galleries[ranking.heading].insert(0, thumbnail_of(queries, Entry([row], {}, "The query"), extractor))
    rows = (entry.cells for ranking in rankings for entry in ranking.entries())
    columns = max((ranking.columns for ranking in rankings), key=len)
    writers = {
        findings.MATCHES: lambda path: write_table(path, columns, rows),
        findings.REPORT: lambda path: files.write_atomically(path, page.render()),
    }
    findings.publish(folder, writers)
    log.info("Table: %s\nReport: %s", folder / findings.MATCHES, folder / findings.REPORT)


def _matches(queries: Collection, query: int, images: Collection, count: int, device: torch.device) -> Ranking:
    """A query that is among the images does not find its own file, but it finds any copy."""
    is_own = torch.tensor([path == queries.paths[query] for path in images.paths])
    bank = Bank(images.features.values, is_own.long())
    (similarities,), (rows,) = neighbors(
        bank, Bank(queries.features.values[[query]], torch.ones(1).long()), count, device
    )

    def entry(place: int) -> Entry:
        row, similarity = int(rows[place]), f"{similarities[place]:.4f}"
        cells = (
            images.cells(row) | {"similarity": similarity} | queries.cells(query, "query") | {"path": images.paths[row]}
        )
        del cells["query_label"]
        return Entry([row], cells, f"Similarity {similarity}")

    return Ranking(f"Most like {queries.name(query)}", "", "", images, int(similarities.isfinite().sum()), entry)
