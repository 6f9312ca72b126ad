"""The `evaluate` command."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from dinov2_win.commands.base import WEIGHTS, batch_size_flag, image_size_flag, output_dir_flag, weights_flag
from dinov2_win.commands.datasets import check_data
from dinov2_win.commands.launching import OnMachines
from dinov2_win.config import Config
from dinov2_win.config.flags import REQUIRED, Flag, Form, dataset_flag, flag, flags_of, whole_number
from dinov2_win.data.datasets.specs import is_same_dataset
from dinov2_win.data.manifest.request import DataRequest, Purpose
from dinov2_win.errors import UserError
from dinov2_win.evaluation.probes import PROBES, Probe
from dinov2_win.evaluation.scored_data import METRICS, ScoredData, ScoredSets
from dinov2_win.launch.launcher import launch
from dinov2_win.storage.locate import locate_weights
from dinov2_win.system import files, outputs
from dinov2_win.system.events import Finished
from dinov2_win.system.output_names import paths_inside

log = logging.getLogger(__name__)

_PROBES_BY_NAME = {name: probe for probe in PROBES for name in (probe.name, *probe.other_names)}


@dataclass(frozen=True, kw_only=True)
class EvaluateRequest(OnMachines):
    """Score a backbone's frozen features on labeled images, as a classifier or as a segmenter."""

    name = "evaluate"

    # Second spellings are those of the original DINOv2.
    protocol: str = flag(
        REQUIRED,
        "the probe, of which knn is the quickest",
        form=Form.WORD,
        choices=list(_PROBES_BY_NAME),
        metavar="|".join(probe.name for probe in PROBES),
    )
    weights: str = weights_flag()
    baseline: str | None = flag(None, "also score these, on the same images", metavar=WEIGHTS)
    data: str | None = dataset_flag(None, "labeled images; unless they have splits, a fifth of each class is held out")
    train_data: str | None = dataset_flag(
        None, "in place of --data: the images to learn from", "--train-data", "--train-dataset"
    )
    val_data: str | None = dataset_flag(None, "and those to be scored on", "--val-data", "--val-dataset")
    output_dir: str | None = output_dir_flag(None, "for the results and the model (default: runs/<protocol>-<weights>)")
    image_size: int | None = image_size_flag()
    batch_size: int | None = batch_size_flag("; for linear, also those of a step, over all cards (default: 128)")
    num_workers: int | None = flag(
        None,
        "processes that decode images, for each card",
        parse=whole_number(0),
        metavar="N",
        setting="train.num_workers",
    )
    metric_type: str = flag(
        METRICS[0],
        "how accuracy is averaged: over images, over classes, or over images that may have several right answers",
        "--metric-type",
        "--val-metric-type",
        choices=METRICS,
    )
    real_labels: str | None = flag(
        None, "for imagenet_real_accuracy: a JSON list of class numbers for each image, by file name", metavar="FILE"
    )
    val_class_mapping_fpath: str | None = flag(
        None, "a .npy file with the number of the training class that each of --val-data stands for", metavar="FILE"
    )
    test: bool = flag(False, "also score the data's own test split")
    test_datasets: Sequence[str] = flag((), "also score on these", form=Form.LIST, metavar="DIR|SPEC")
    test_metric_types: Sequence[str] = flag((), "a metric for each", form=Form.LIST, choices=METRICS, metavar="TYPE")
    test_class_mapping_fpaths: Sequence[str] = flag((), "a class mapping for each", form=Form.LIST, metavar="FILE")
    probe_values: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the probes' own options

    @classmethod
    def flags(cls) -> dict[str, Flag]:
        flags = dict(flags_of(cls))
        for probe in PROBES:
            for name, own in flags_of(probe).items():
                shared = flags.setdefault(name, dataclasses.replace(own, heading=f"{probe.name}: {probe.__doc__}"))
                assert shared.help == own.help, f"The option {name} of {probe.name} means something else elsewhere."
        return flags

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        own = {name: value for name, value in values.items() if name in flags_of(cls)}
        return cls(**own, probe_values={name: value for name, value in values.items() if name not in own})

    def values(self) -> dict[str, Any]:
        return super().values() | dict(self.probe_values)

    @property
    def probe(self) -> Probe:
        """The probe, with whichever of the options it has a field for."""
        kind = _PROBES_BY_NAME[self.protocol]
        fields = {field.name for field in dataclasses.fields(kind)}
        return kind(**{name: value for name, value in self.values().items() if name in fields})

    @property
    def scored_sets(self) -> ScoredSets:
        """What is to be scored, and how."""
        specs = self.test_datasets
        metrics = self.test_metric_types or [self.metric_type] * len(specs)
        mappings: Sequence[str | None] = self.test_class_mapping_fpaths or [None] * len(specs)
        if len(metrics) != len(specs) or len(mappings) != len(specs):
            raise UserError("Give one metric type and one class mapping for each of --test-datasets, or none at all.")
        val = ScoredData(self.data or self.val_data or "", self.metric_type, self.val_class_mapping_fpath)
        return ScoredSets(val, list(map(ScoredData, specs, metrics, mappings)), self.test, self.real_labels)

    def data_request(self, config: Config) -> DataRequest:
        """Return what the evaluation asks of its data. One dataset that is given for both roles is split."""
        if bool(self.data) == bool(self.train_data or self.val_data) or bool(self.train_data) != bool(self.val_data):
            raise UserError("Give either --data, or both --train-data and --val-data.")
        request = DataRequest(self.data or self.train_data or "", config.data, Purpose.SCORE)
        tests = [own.spec for own in self.scored_sets.tests]
        request = self.probe.data_request(dataclasses.replace(request, val_data=self.val_data or "", test_data=tests))
        if self.data or (is_same_dataset(request.data, request.val_data) and request.masks == request.val_masks):
            return dataclasses.replace(request, val_data="", holds_out=True)
        return request

    def run(self) -> Finished:
        given = self.given()
        data = self.data_request(given.config)
        options = self.launch_options(given.config)
        for name in sorted(self.probe_values.keys() - flags_of(type(self.probe)).keys()):
            log.warning("%s has no effect on %s.", self.flags()[name].spellings[0], self.probe.name)
        check_data(data)
        for weights in filter(None, [self.weights, self.baseline]):
            locate_weights(weights)  # Any download happens here, since in a rank it would look like a hang.
        (usual_folder,) = paths_inside(Path("runs"), [f"{self.probe.name}-{files.full_path(self.weights).stem}"])
        folder = files.writable_folder(self.output_dir or usual_folder)
        if self.slurm:
            self.submit(folder, [data.data, data.val_data], given.config.data)
        else:
            with outputs.guarded(folder, given.config.data.wait_seconds):
                launch("dinov2_win.commands.evaluating:evaluate", self, given, folder, options=options)
        return Finished(files.plain(folder))
