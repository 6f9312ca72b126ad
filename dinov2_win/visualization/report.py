"""A run's `report.html`: one file with the run's curves and pictures. Its layout is in report.html.jinja."""

import base64
from pathlib import Path

import jinja2
from PIL import Image

from dinov2_win.config import ResolvedConfig, dump_config
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.decoding import Decoding
from dinov2_win.evaluation.features import FeatureExtractor, Features
from dinov2_win.system import files
from dinov2_win.visualization import feature_maps, samples
from dinov2_win.visualization.charts import LineChart
from dinov2_win.visualization.image_grids import encode, enlarge, image_grid

_EXAMPLES = 6  # images in the pictures of features
_CROP_EXAMPLES = 4
_MAX_PCA_SIZE = 336  # in pixels
_CHART_TITLES = {
    "knn_top1": "k-NN top-1, %",
    "total_loss": "Loss",
    "effective_rank": "Effective rank",
    "feature_spread": "Feature spread",
    "teacher_entropy": "Teacher entropy",
    "speed": "Images per second",
}

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("dinov2_win", "visualization"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class Report:
    """The report at `path` of a run on `data`.

    Its pictures are also kept as files in the folder `store`, so that those of the start outlast a resume.
    """

    def __init__(self, path: Path, store: Path, config: ResolvedConfig, data: Dataset) -> None:
        self._path = path
        self._store = store
        self._config = config
        self._data = data

    def draw(self, extractor: FeatureExtractor, dataset: Dataset, bank: Features, at_start: bool) -> None:
        """Draw the pictures of the model in `extractor`, whose features of `dataset` are `bank`."""
        moment = "start" if at_start else "now"
        decoding = extractor.preprocessing.decoding(self._config.data.max_pixels)
        pca = _pca_picture(extractor, dataset, bank, decoding)
        if pca is not None:
            self._keep(f"pca_{moment}", pca)
        # Stored runs have a picture by this name, in this spelling.
        self._keep(f"neighbours_{moment}", samples.neighbor_grid(dataset, bank, decoding, _EXAMPLES))

    def write(self, step: int, verdict: str, rows: list[dict[str, float]]) -> None:
        """Write the page, with the pictures drawn so far and a chart for each main metric in the logged `rows`."""
        if not (self._store / "crops.jpg").exists():
            self._keep("crops", samples.crop_grid(self._data, self._config, _CROP_EXAMPLES))
        pictures = {path.stem: base64.b64encode(path.read_bytes()).decode() for path in self._store.glob("*.jpg")}

        page = _TEMPLATES.get_template("report.html.jinja").render(
            title=self._path.parent.name,
            step=step,
            total_steps=self._config.total_steps,
            num_images=len(self._data),
            data_description=files.plain(self._data.description),
            verdict=verdict,
            charts=self._charts(rows),
            pictures=pictures,
            settings=dump_config(self._config),
        )
        files.write_atomically(self._path, page)

    def _charts(self, rows: list[dict[str, float]]) -> list[LineChart]:
        rows = [row | {"speed": self._config.global_batch / row["iter_time"]} for row in rows]
        charts = []
        for metric, title in _CHART_TITLES.items():
            series = [(_steps_done(row), row[metric]) for row in rows if row.get(metric) is not None]
            if series:
                charts.append(LineChart.of(title, series))
        return charts

    def _keep(self, name: str, image: Image.Image) -> None:
        with files.best_effort("keep a picture for the report"):
            folder = files.writable_folder(self._store)
            files.write_atomically(folder / f"{name}.jpg", encode(image, "JPEG"))


def _steps_done(row: dict[str, float]) -> float:
    """Return where a row belongs on a chart: after its step, except for the first, whose scores were taken before."""
    return 0 if row["iteration"] == 0 else row["iteration"] + 1


def _pca_picture(
    extractor: FeatureExtractor, dataset: Dataset, bank: Features, decoding: Decoding
) -> Image.Image | None:
    """Draw a few of the bank's images above their patch features. Return None if none of them can be read."""
    size = min(2 * extractor.preprocessing.image_size, _MAX_PCA_SIZE)
    indices = bank.indices[samples.evenly_spaced(len(bank.indices), _EXAMPLES)]
    decoded = samples.decode_readable(dataset, indices, decoding, size)
    images = [feature_maps.fit_to_patches(pixels, size, extractor.model.arch.patch_size) for pixels in decoded]
    if not images:
        return None

    zoom = max(1, 2 * samples.THUMBNAIL_SIZE // size)
    rows = []
    for row in feature_maps.pca_rows(extractor, images):
        rows.append([enlarge(picture, zoom) for picture in row])
    return image_grid(rows)
