"""What each rank does for `evaluate`."""

from pathlib import Path

from dinov2_win.commands.assessment import Assessment, Subject
from dinov2_win.commands.evaluate import EvaluateRequest
from dinov2_win.config.inheritance import Given
from dinov2_win.distributed.context import DistContext
from dinov2_win.evaluation import setup
from dinov2_win.evaluation.tasks import ClassificationTask, SegmentationTask
from dinov2_win.system import logs


@setup.within_free_memory
def evaluate(dist_ctx: DistContext, request: EvaluateRequest, given: Given, folder: Path) -> None:
    """Run the probe that the request names."""
    logs.log_to_folder(folder, dist_ctx.rank)
    probe = request.probe
    subject = Subject(
        probe.name, probe.title, request.weights, request.baseline, request.batch_size, request.scored_sets
    )
    with Assessment.collecting_warnings() as warnings:
        backbone = setup.load_model(request.weights, given, probe)
        baseline = setup.load_baseline(request.baseline, given, probe) if request.baseline else None
        data = request.data_request(given.config)
        task = SegmentationTask if data.by_masks else ClassificationTask
        assessment = Assessment(dist_ctx, subject, given, folder, backbone, baseline, data, task)
        assessment.score(probe)
    assessment.publish(warnings)
