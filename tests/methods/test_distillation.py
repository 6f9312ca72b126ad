"""Both kinds of distillation against plain transcriptions of their formulas."""

import pytest
import torch
import torch.nn.functional as F
from helpers import command_here, metrics, train_here
from stages import first_step, next_micro_batches, stage_settings

from dinov2_win.data.transforms.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from dinov2_win.methods.encoders import BackboneWithHeads
from dinov2_win.storage.foreign_weights import head_shapes
from dinov2_win.storage.reading import read_weights

OWN_NORMALIZATION = ("data.mean=[0.5,0.5,0.5]", "data.std=[0.25,0.25,0.25]")


def one_step(stage, run, photos, *settings):
    """Return a micro-batch, a plain copy of the student, and the step's losses and gradients."""
    train_step = first_step(*stage_settings(stage, run), *OWN_NORMALIZATION, "student.drop_path_rate=0", *settings)
    student = train_step.method.build_student()
    student.load_state_dict(train_step.method.student.module.state_dict())
    (micro_batch,) = next_micro_batches(train_step, photos)
    losses = train_step.forward_backward(train_step.regroup([micro_batch])).losses
    gradients = {name: weight.grad for name, weight in train_step.method.student.trained_params.items()}
    return micro_batch, student, losses, gradients


def teachers_tokens(run, crops):
    """Return the class and patch tokens. The teacher has a register, and patches of half the student's width."""
    pixels = crops * 0.25 + 0.5
    crops = (pixels - torch.tensor(IMAGENET_MEAN).view(3, 1, 1)) / torch.tensor(IMAGENET_STD).view(3, 1, 1)
    (tokens,) = read_weights(str(run)).build().encode([F.interpolate(crops, 8, mode="bicubic", antialias=True)])
    return torch.cat([tokens[:, :1], tokens[:, 2:]], dim=1).detach()


def assert_same_loss(losses, gradients, expected, student):
    expected.backward()
    torch.testing.assert_close(losses["total_loss"], expected.detach())
    expected_gradients = {name: weight.grad for name, weight in student.named_parameters() if weight.grad is not None}
    torch.testing.assert_close(gradients, expected_gradients, atol=2e-5, rtol=1e-3)


def test_feature_distillation_is_the_sum_of_three_squared_errors(photos, finished_run):
    batch, student, losses, gradients = one_step(
        "distilled features", finished_run, photos, "ibot.mask_ratio_min_max=[0.5,0.5]"
    )
    (crops,) = batch.crops
    masks = torch.from_numpy(batch.patch_masks)
    assert 0 < masks.any(1).sum() < len(masks)

    target = teachers_tokens(finished_run, crops)
    (unmasked,) = student.backbone.encode([crops])
    (masked,) = student.backbone.encode([crops], masks)
    expected = (
        F.mse_loss(student.cls_projector(unmasked[:, 0]), target[:, 0])
        + F.mse_loss(student.token_projector(unmasked), target)
        + F.mse_loss(student.masked_projector(masked[:, 1:][masks]), target[:, 1:][masks])
    )
    assert_same_loss(losses, gradients, expected, student)


def logits(head, tokens):
    bottleneck, prototypes = head(tokens)
    return bottleneck @ prototypes.T


def sinkhorn_knopp(scores):
    q = (scores.double() / 0.04).exp()
    for _ in range(3):
        q = q / q.sum(0)
        q = q / q.sum(1, keepdim=True)
    return q.float().detach()


def cross_entropy(probs, scores):
    return -(probs * (scores / 0.1).log_softmax(-1)).sum(-1).mean()


def koleo(tokens):
    unit = F.normalize(tokens, dim=1)
    return -(torch.cdist(unit, unit) + 9 * torch.eye(len(unit))).amin(1).log().mean()


def test_distillation_by_heads_is_dinov2_on_unmasked_crops_and_all_patches(photos, finished_run):
    batch, student, losses, gradients = one_step(
        "distilled by heads", finished_run, photos, "train.centering=sinkhorn_knopp"
    )
    weights = read_weights(str(finished_run))
    teacher = BackboneWithHeads(weights.arch, head_shapes(weights, "the run"))
    teacher.load_state_dict(weights.heads, strict=False)
    tokens = teachers_tokens(finished_run, batch.crops[0])
    class_targets = sinkhorn_knopp(logits(teacher.dino_head, tokens[:, 0])).chunk(2)
    patch_targets = sinkhorn_knopp(logits(teacher.ibot_head, tokens[:, 1:].flatten(0, 1)))

    of_global, of_local = student.backbone.encode(batch.crops)
    views = [*of_global[:, 0].chunk(2), *of_local[:, 0].chunk(2)]
    pairs = [
        cross_entropy(target, logits(student.dino_head, view))
        for teachers_view, target in enumerate(class_targets)
        for students_view, view in enumerate(views)
        if students_view != teachers_view
    ]
    ibot = cross_entropy(patch_targets, logits(student.ibot_head, of_global[:, 1:].flatten(0, 1)))
    expected = sum(pairs) / len(pairs) + ibot + 0.1 * (koleo(views[0]) + koleo(views[1]))
    assert_same_loss(losses, gradients, expected, student)


def test_a_run_reports_its_frozen_teachers_score(photos, other_photos, finished_run):
    command_here("export", "--weights", finished_run, "--format", "hub", "--output-dir", "bare")
    arguments = ("--teacher", "bare", "--val-data", other_photos, "--steps", 2, "student.embed_dim=16")
    train_here(photos, "run", *arguments, "--stop-at", 1)
    output = train_here(photos, "run", *arguments)

    expected = metrics(finished_run)[-1]["knn_top1"]
    assert [row["teacher_knn_top1"] for row in metrics("run")] == [expected] * 2
    assert f"The frozen teacher has {expected:.2f}%" in output
    assert "masked_patch_loss" in metrics("run")[-1]
    assert not read_weights("run").heads
    assert "has no heads" in train_here(photos, "other", *arguments, "distill.loss=dino", status=2)


def test_the_student_scores_as_many_prototypes_as_its_teacher(photos, finished_run):
    config = first_step(
        f"distill.teacher={finished_run}", "ibot.separate_head=false", "dino.head_n_prototypes=9"
    ).config
    assert {name: shape.n_prototypes for name, shape in config.head_shapes.items()} == {"dino": 64, "ibot": 48}
    output = train_here(photos, "run", "--teacher", finished_run, "dino.head_n_prototypes=9", status=2)
    assert "has dino.head_n_prototypes=64" in output


@pytest.mark.parametrize("loss", ["dino", "features"])
def test_a_student_with_adapters_and_other_channels_learns(photos, finished_run, loss):
    settings = (f"distill.teacher={finished_run}", f"distill.loss={loss}", "student.in_chans=1")
    train_step = first_step(*stage_settings("adapters", finished_run), *settings)
    micro_batches = next_micro_batches(train_step, photos)
    losses = [train_step(micro_batches)["total_loss"] for _ in range(8)]
    assert losses[-1] < losses[0]


def test_a_student_from_rgb_weights_gets_a_gray_teachers_channels_and_range(photos, finished_run):
    train_here(
        photos, "gray", "--steps", 1, "student.in_chans=1", "data.value_range=[0,4000]", "evaluation.knn_every=0"
    )
    train_step = first_step("distill.teacher=gray", f"student.pretrained_weights={finished_run}")
    assert (train_step.config.student.in_chans, train_step.method.frozen_teacher.arch.in_chans) == (1, 1)
    assert train_step.config.data.value_range == [0, 4000]
    assert (
        train_step.config.data.mean == train_step.method.frozen_teacher.mean == read_weights("gray").preprocessing.mean
    )
