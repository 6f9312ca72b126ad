"""Each loss has the value and the gradients of its formula, written out with loops and whole logits."""

import pytest
import torch
import torch.nn.functional as F

from dinov2_win.distributed.context import DistContext
from dinov2_win.methods.cross_entropy import LogitsFormat, chunked_cross_entropy
from dinov2_win.methods.losses import dino_loss, ibot_loss, koleo_loss
from dinov2_win.methods.targets import StepLogits, TeacherProbs, sinkhorn_knopp
from dinov2_win.models.head import FactoredLogits

B = 3  # images
K = 11  # prototypes
D = 5  # the width of the features and of the bottleneck
IN_SMALL_CHUNKS = LogitsFormat(torch.float32, chunk_bytes=4 * K * torch.float32.itemsize)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_logits(rows):
    bottleneck = F.normalize(torch.randn(rows, D)).requires_grad_()
    prototypes = F.normalize(torch.randn(K, D)).requires_grad_()
    return FactoredLogits(bottleneck, prototypes)


def multiplied_out(logits):
    return logits.bottleneck @ logits.prototypes.T


def mean_cross_entropy(teacher_probs, student_logits):
    return -(teacher_probs * (student_logits / 0.1).log_softmax(1)).sum(1).mean()


def assert_same_value_and_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, inputs), torch.autograd.grad(expected, inputs))


@pytest.mark.parametrize("local_crops", [1, 4])
def test_dino_loss_pairs_each_global_crop_with_every_other_crop(local_crops):
    student = random_logits((2 + local_crops) * B)
    teacher_probs = torch.randn(2 * B, K).softmax(1)

    global_terms = []
    local_terms = []
    for teacher_crop, probs in enumerate(teacher_probs.split(B)):
        for student_crop, logits in enumerate(multiplied_out(student).split(B)):
            if student_crop >= 2:
                local_terms.append(mean_cross_entropy(probs, logits))
            elif student_crop != teacher_crop:
                global_terms.append(mean_cross_entropy(probs, logits))
    pairs = len(global_terms) + len(local_terms)

    loss = dino_loss(student, teacher_probs, IN_SMALL_CHUNKS)
    torch.testing.assert_close(loss.global_crops, sum(global_terms) / pairs)
    torch.testing.assert_close(loss.local_crops, sum(local_terms) / pairs)
    assert_same_value_and_gradients(loss.total, sum(global_terms + local_terms) / pairs, inputs=student)


def test_ibot_loss_weighs_each_crop_alike_however_many_patches_it_masks():
    masks = torch.tensor([[1, 1, 1, 0], [0, 0, 0, 0], [0, 1, 0, 0], [1, 0, 0, 1]], dtype=torch.bool)
    patches_per_crop = masks.sum(1).tolist()
    student = random_logits(sum(patches_per_crop))
    teacher_logits = FactoredLogits(torch.randn(sum(patches_per_crop), D), torch.randn(K, D))

    probs_by_crop = multiplied_out(teacher_logits).softmax(1).split(patches_per_crop)
    logits_by_crop = multiplied_out(student).split(patches_per_crop)
    terms = [mean_cross_entropy(probs, logits) for probs, logits in zip(probs_by_crop, logits_by_crop) if len(probs)]
    expected = sum(terms) / len(masks)  # the crop without masked patches counts too

    teacher_probs = TeacherProbs(teacher_logits, bias=torch.zeros(K), form=IN_SMALL_CHUNKS)
    loss = ibot_loss(student, teacher_probs, masks, masked_patches=masks.flatten().nonzero().flatten())
    assert_same_value_and_gradients(loss, expected, inputs=student)


def test_koleo_loss_is_minus_the_mean_log_distance_to_the_nearest_neighbor():
    features = torch.randn(3, 7, D, requires_grad=True)

    log_distances = []
    for unit in features / features.norm(dim=2, keepdim=True):
        for i in range(len(unit)):
            nearest = min((unit[i] - unit[j] + 1e-8).norm() for j in range(len(unit)) if j != i)
            log_distances.append((nearest + 1e-8).log())
    expected = -sum(log_distances) / len(log_distances)

    assert_same_value_and_gradients(koleo_loss(features), expected, inputs=features)


def test_koleo_treats_duplicates_that_rounding_parted_as_exact_ones():
    exact = torch.randn(1, 5, D)
    exact[0, 1] = exact[0, 0]
    rounded = exact.clone()
    rounded[0, 1] *= 1 + 2e-7 * torch.randn(D)
    assert not rounded.equal(exact)

    (expected,) = torch.autograd.grad(koleo_loss(exact.requires_grad_()), exact)
    (gradient,) = torch.autograd.grad(koleo_loss(rounded.requires_grad_()), rounded)

    torch.testing.assert_close(koleo_loss(rounded), koleo_loss(exact))
    # A third image may take either copy for its neighbor, so only the sum of their gradients is determined.
    torch.testing.assert_close(gradient[0, :2].sum(0), expected[0, :2].sum(0))
    assert gradient.norm() < 1


def test_koleo_parts_images_as_close_as_those_of_a_fresh_network():
    features = torch.tensor([[[1.0, 0.0], [1.0, 3e-6]]], requires_grad=True)

    (gradient,) = torch.autograd.grad(koleo_loss(features), features)

    assert gradient[0, :, 1].tolist() == pytest.approx([1 / 3e-6, -1 / 3e-6], rel=0.01)


@pytest.mark.cuda
@pytest.mark.parametrize("spread", [0.05, 1.0], ids=["collapsed features", "spread features"])
def test_fp16_logits_follow_fp32_with_the_papers_number_of_prototypes(spread):
    """Here most probabilities are below fp16's normal range, and a row's weight is too small for it."""

    def random_head():
        bottleneck = F.normalize(torch.ones(64, 32) + spread * 8 * torch.randn(64, 32))
        return FactoredLogits(bottleneck.cuda().requires_grad_(), prototypes.cuda().requires_grad_())

    def loss_and_gradients(dtype):
        form = LogitsFormat(dtype, chunk_bytes=8 << 20)
        logits = StepLogits(form, temperature=0.04)
        with torch.no_grad():
            probs = logits.add(teacher)
            list(sinkhorn_knopp([logits], DistContext().start_all_gather))
        weights = torch.full((64,), 1e-6, device="cuda")
        loss, _ = chunked_cross_entropy(student, probs, weights, 0.1, form)
        return loss, torch.autograd.grad(loss, student)

    prototypes = F.normalize(torch.randn(131072, 32))
    teacher = random_head()
    student = random_head()
    expected_loss, expected_gradients = loss_and_gradients(torch.float32)
    loss, gradients = loss_and_gradients(torch.float16)

    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-3)
    for gradient, expected in zip(gradients, expected_gradients):
        assert (gradient - expected).norm() < 0.01 * expected.norm()
