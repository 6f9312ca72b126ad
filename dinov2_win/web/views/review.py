"""Auditing, searching and labeling."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import flask
import numpy as np
from werkzeug.wrappers import Response

from dinov2_win.commands.search import SearchRequest
from dinov2_win.commands.spelling import as_typed
from dinov2_win.data.manifest.csv_file import from_cell
from dinov2_win.errors import UserError
from dinov2_win.storage import findings
from dinov2_win.system import files
from dinov2_win.web.job_view import JobView
from dinov2_win.web.views import common
from dinov2_win.web.views.common import Card, labels_of, latest_done, paged, project_named, table_rows, workspace

blueprint = flask.Blueprint("review", __name__, url_prefix="/datasets/<name>")

_LISTS = {
    findings.LABEL_NEXT: "To label next",
    findings.SUSPECT_LABELS: "Suspect labels",
    findings.DUPLICATES: "Near-duplicates",
    findings.STRAYS: "Strays",
}


class _Neighbors(NamedTuple):
    paths: list[str]
    rows: np.ndarray
    similarities: np.ndarray


@blueprint.get("/audit")
def audit(name: str) -> str:
    """Show one of the latest audit's lists."""
    project = project_named(name)
    done = latest_done(project, "audit")
    shown = cards = None
    if done and done.output:
        filled = (own for own in _LISTS if any(table_rows(done.output / own)))
        shown = next((own for own in _LISTS if own == flask.request.args.get("list")), None) or next(
            filled, findings.STRAYS
        )
        cards = paged(_cards_of(done.output / shown))
    return flask.render_template(
        "audit.html",
        project=project,
        job=next(iter(workspace().jobs(project, "audit")), None),
        done=done,
        lists=_LISTS,
        shown=shown,
        cards=cards,
        labels=labels_of(project),
        weights=common.weights_choices(),
    )


@blueprint.post("/audit")
def start_audit(name: str) -> Response:
    """Queue an audit."""
    project = project_named(name)
    folder = files.plain(project.new_folder("audits", "audit"))
    weights = flask.request.form["weights"]
    common.start_on_data(project, "audit", weights=weights, output_dir=folder)
    return flask.redirect(flask.url_for(".audit", name=name), 303)


@blueprint.get("/similar")
def similar(name: str) -> str:
    """Show the neighbors that the latest audit has found of an image."""
    project = project_named(name)
    done = latest_done(project, "audit")
    path = flask.request.args["path"]
    neighbors = _read_neighbors(done.output / findings.NEIGHBORS) if done and done.output else None
    if not done or not neighbors or path not in neighbors.paths:
        raise UserError("Similar images are known once an audit has seen this image. Run one under Audit and label.")
    row = neighbors.paths.index(path)
    found = zip(neighbors.rows[row].tolist(), neighbors.similarities[row].tolist(), strict=True)
    cards = [Card(neighbors.paths[own], f"Similarity {value:.3f}") for own, value in found if np.isfinite(value)]
    values = {key: value for key, value in done.request.values().items() if key in SearchRequest.flags()}
    search = SearchRequest.of(values | {"query": path, "output_dir": None})
    return flask.render_template(
        "similar.html",
        project=project,
        cards=paged([Card(path, "The query"), *cards]),
        labels=labels_of(project),
        command_line=as_typed(search),
    )


@blueprint.post("/search")
def search(name: str) -> Response:
    """Look for images like some uploaded ones, by the latest audit's model, whose features are cached."""
    project = project_named(name)
    done = latest_done(project, "audit")
    weights = done.request.values().get("weights") if done else None
    query = files.plain(common.save_uploads(project))
    folder = files.plain(project.new_folder("searches", "search"))
    return common.show(common.start_on_data(project, "search", weights=weights, query=query, output_dir=folder))


@blueprint.post("/labels")
def label(name: str) -> Response:
    """Apply a label, or another choice, to the ticked images, and go back to where they were."""
    form = flask.request.form
    with workspace().lock:
        labels = common.required_labels(project_named(name))
        paths = form.getlist("image")
        if "all_labeled" in form:
            paths = [row.file for row in labels.rows.values() if row.title == form["all_labeled"] and not row.left_out]
        if not paths:
            raise UserError("No image was ticked. Go back, and tick some first.")
        if "label" in form:
            labels.give(paths, form["label"])
        elif form["choice"] == "leave out":
            labels.leave_out(paths)
        elif form["choice"] == "undo":
            labels.undo(set(paths))
        elif form["new_label"].strip():
            labels.give(paths, form["new_label"])
        else:
            raise UserError("The new label is empty. Go back, and type its name.")
    back = flask.request.referrer or ""
    return flask.redirect(
        back if back.startswith(flask.request.host_url) else flask.url_for("data.account", name=name), 303
    )


def matches_of(job: JobView) -> Iterator[Card]:
    """Yield what a search has found."""
    assert job.output, "The page gives each search a folder."
    for row in table_rows(job.output / findings.MATCHES):
        yield Card(row["path"], f"{row['similarity']} to {row['query'].removeprefix('./')}")


def _cards_of(table: Path) -> Iterator[Card]:
    for place, row in enumerate(table_rows(table), start=1):
        if table.name == findings.DUPLICATES:
            likeness = "identical" if row["identical"] == "True" else row["similarity"]
            for path, split in ((row["path"], row["split"]), (row["other_path"], row["other_split"])):
                across = f"; across a split, in {split}" if row["crosses_split"] == "True" else ""
                yield Card(path, f"Pair {place}: {likeness}{across}")
        elif table.name == findings.SUSPECT_LABELS:
            yield Card(row["path"], f"{float(row['agreement']):.0%} agree; most say {from_cell(row['suggested'])}")
        else:
            yield Card(row["path"], f"Distance {row['distance']}" if "distance" in row else "")


@functools.lru_cache(maxsize=1)
def _read_neighbors(path: Path) -> _Neighbors:
    with np.load(path) as arrays:
        paths = arrays["paths"].tobytes().decode(errors="surrogatepass").split("\0")
        return _Neighbors(paths, arrays["rows"], arrays["similarities"])
