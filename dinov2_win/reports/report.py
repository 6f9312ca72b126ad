"""A run's `report.html`."""

import base64
import json
from pathlib import Path

import numpy as np
from PIL import Image

from dinov2_win.config import ResolvedConfig, dump_config
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.reports import curves, feature_maps, samples
from dinov2_win.reports.image_grids import encode
from dinov2_win.reports.page import ClassTables, Page
from dinov2_win.reports.samples import NeighborRow, Shown
from dinov2_win.system import files

_CROP_EXAMPLES = 4
_MOMENTS = {"start": "Before", "now": "After"}


class Report:
    """The report at `path` of a run on `data`.

    Its pictures are also kept as files in the folder `store`, so that those of the start outlast a resume.
    """

    def __init__(
        self,
        path: Path,
        store: Path,
        config: ResolvedConfig,
        data: Dataset,
        facts: dict[str, list[str]],
        warnings: list[str],
    ) -> None:
        self._path = path
        self._store = store
        self._config = config
        self._data = data
        self._facts = facts
        self._warnings = warnings  # The list grows during the run.

    def draw(self, extractor: FeatureExtractor, bank: Shown, queries: Shown, at_start: bool) -> None:
        """Draw the pictures of the model in `extractor`, whose features `bank` and `queries` are."""
        moment = "start" if at_start else "now"
        components_file = self._store / "pca_start.npy"
        earlier = None if at_start or not components_file.exists() else np.load(components_file)
        if drawn := feature_maps.pca_picture(extractor, queries.dataset, queries.features.indices, earlier):
            picture, components = drawn
            self._keep_picture(f"pca_{moment}", picture)
            if at_start:
                self._keep(components_file.name, lambda file: np.save(file, components))
        self._keep(f"neighbors_{moment}.json", json.dumps(samples.neighbor_rows(bank, queries, extractor.decoding)))

    def write(self, step: int, verdict: list[str], classes: list[ClassTables], rows: list[dict[str, float]]) -> None:
        """Write the page, with the pictures drawn so far and a chart for each main metric in the logged `rows`."""
        if not (self._store / "crops.jpg").exists():
            self._keep_picture("crops", samples.crop_grid(self._data, self._config, _CROP_EXAMPLES))
        kept = {path.stem: base64.b64encode(path.read_bytes()).decode() for path in self._store.glob("*.jpg")}

        def present(captions: dict[str, str]) -> dict[str, str]:
            return {caption: kept[name] for name, caption in captions.items() if name in kept}

        config = self._config
        progress = f"Step {step:,} of {config.total_steps:,}, with {config.global_batch:,} images in each."
        page = Page(
            title=self._path.parent.name,
            verdict=verdict,
            facts={"Run": [progress]} | self._facts,
            charts=curves.charts_of({"": curves.with_speed(rows, config.global_batch)}),
            classes=classes,
            neighbors={caption: found for moment, caption in _MOMENTS.items() if (found := self._neighbors(moment))},
            pictures={
                feature_maps.PCA_HEADING: present({f"pca_{moment}": caption for moment, caption in _MOMENTS.items()}),
                "What training sees": present({"crops": "Global crops, the same with their masks, and local crops"}),
            },
            settings=dump_config(config),
            warnings=self._warnings,
        )
        files.write_atomically(self._path, page.render())

    def _neighbors(self, moment: str) -> list[NeighborRow]:
        try:
            rows = json.loads((self._store / f"neighbors_{moment}.json").read_bytes())
        except (OSError, ValueError):
            return []
        return [[samples.Thumbnail(*fields) for fields in row] for row in rows]

    def _keep_picture(self, name: str, image: Image.Image) -> None:
        self._keep(f"{name}.jpg", encode(image, "JPEG"))

    def _keep(self, name: str, content: files.Content) -> None:
        with files.best_effort("keep a picture for the report"):
            files.write_atomically(files.writable_folder(self._store) / name, content)
