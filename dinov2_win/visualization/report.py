"""A run's `report.html`: one file, with its pictures inside."""

import base64
import html
from pathlib import Path

from PIL import Image

from dinov2_win.config import ResolvedConfig, dump_config
from dinov2_win.data.dataset import Dataset
from dinov2_win.evaluation.features import FeatureExtractor, Features
from dinov2_win.system import files
from dinov2_win.visualization import feature_maps, samples
from dinov2_win.visualization.charts import line_chart
from dinov2_win.visualization.image_grids import encoded, image_grid, to_image

_EXAMPLES = 6
_CURVES = {
    "knn_top1": "k-NN top-1, %",
    "total_loss": "Loss",
    "effective_rank": "Effective rank",
    "feature_spread": "Feature spread",
    "teacher_entropy": "Teacher entropy",
    "speed": "Images per second",
}
_SECTIONS = {
    "Patch features: like colours mean like features": {"pca_start": "At the start", "pca_now": "Now"},
    "Nearest neighbours of each row's first image": {"neighbours_start": "At the start", "neighbours_now": "Now"},
    "What training sees": {"crops": "Global crops, the same with their masks, and local crops"},
}
_STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 1160px; margin: 2em auto; padding: 0 1em; color: #222 }
section { display: flex; flex-wrap: wrap; gap: 1.5em } figure { margin: 0 } figcaption { margin-bottom: .4em }
figure:has(img) { flex: 1 1 480px } img { max-width: 100% } text { font-size: 11px; fill: #666 }
path { fill: none; stroke: #bbb } polyline { fill: none; stroke: #1f5fbf; stroke-width: 1.5 } circle { fill: #1f5fbf }
"""


class Report:
    """Pictures are also kept as files in `store`, so that those of the start outlast a resume."""

    def __init__(self, path: Path, store: Path, config: ResolvedConfig, data: Dataset) -> None:
        self._path, self._store, self._config, self._data = path, store, config, data

    def draw(self, extractor: FeatureExtractor, dataset: Dataset, bank: Features, at_start: bool) -> None:
        """`bank` holds features of `dataset`."""
        preprocessing, patch = extractor.preprocessing, extractor.model.arch.patch_size
        decoding, size = preprocessing.decoding(self._config.data.max_pixels), min(2 * preprocessing.image_size, 336)
        sources = [dataset.source(int(bank.indices[row])) for row in samples.evenly(len(bank.indices), _EXAMPLES)]
        images = [feature_maps.fitted(pixels, size, patch) for pixels in samples.readable(sources, decoding, size)]
        moment = "start" if at_start else "now"
        if images:
            rows = [list(map(to_image, images)), feature_maps.principal_components(extractor, images)]
            zoom = max(1, 2 * samples.THUMBNAIL // size)
            rows = [
                [x.resize((x.width * zoom, x.height * zoom), Image.Resampling.NEAREST) for x in row] for row in rows
            ]
            self._keep(f"pca_{moment}", image_grid(rows))
        self._keep(f"neighbours_{moment}", samples.neighbor_grid(dataset, bank, decoding, _EXAMPLES))

    def write(self, step: int, verdict: str, rows: list[dict[str, float]]) -> None:
        config, title = self._config, html.escape(self._path.parent.name)
        if not (self._store / "crops.jpg").exists():
            self._keep("crops", samples.crop_grid(self._data, config, count=4))
        rows = [row | {"speed": config.global_batch / row["iter_time"]} for row in rows]
        # The first line's scores were measured before its step.
        steps = [row["iteration"] and row["iteration"] + 1 for row in rows]
        series = {
            name: [(s, row[name]) for s, row in zip(steps, rows) if row.get(name) is not None] for name in _CURVES
        }
        page = [
            f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>',
            f"<h1>{title}</h1><p>Step {step} of {config.total_steps}, on {len(self._data)} images of ",
            f"{html.escape(files.plain(self._data.description))}.</p><p><b>{html.escape(verdict)}</b></p><section>",
            *(line_chart(_CURVES[name], points) for name, points in series.items() if points),
            "</section><p>The loss says little about quality. Trust k-NN; a spread near 0 means collapse.</p>",
        ]
        for heading, captions in _SECTIONS.items():
            if figures := "".join(self._figure(name, caption) for name, caption in captions.items()):
                page.append(f"<h2>{heading}</h2><section>{figures}</section>")
        page.append(
            f"<details><summary>Settings</summary><pre>{html.escape(dump_config(config))}</pre></details></html>"
        )
        files.write_atomically(self._path, "\n".join(page))

    def _keep(self, name: str, image: Image.Image) -> None:
        with files.best_effort("keep a picture for the report"):
            files.write_atomically(files.writable_folder(self._store) / f"{name}.jpg", encoded(image, "JPEG"))

    def _figure(self, name: str, caption: str) -> str:
        path = self._store / f"{name}.jpg"
        if not path.exists():
            return ""
        source = "data:image/jpeg;base64," + base64.b64encode(path.read_bytes()).decode()
        return f'<figure><figcaption>{caption}</figcaption><img alt="{caption}" src="{source}"></figure>'
