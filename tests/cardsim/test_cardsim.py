"""The simulator computes as the CPU does, and each of its checks can fail."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.simulator

FOUND = 97  # the exit code after a finding
START = """
import os, subprocess, time, pytest, torch
x = torch.ones(1000, device="cuda")
side = torch.cuda.Stream()
pinned = torch.zeros(1000).pin_memory()
"""

# Correct programs. They share a process, since importing torch takes longer than they do.
VALUES = """
torch.manual_seed(0)
layer, data = torch.nn.TransformerEncoderLayer(64, 2, dropout=0, batch_first=True), torch.randn(3, 9, 64)
def gradient(device):
    return torch.autograd.grad(layer.to(device)(data.to(device)).sin().sum(), layer.linear1.weight)[0].cpu()
torch.testing.assert_close(gradient("cuda"), gradient("cpu"), atol=1e-4, rtol=1e-4)
assert x[x > 0].sum() == 1000
assert torch.empty(5_000_000, device="cuda").isnan().all()
"""
ORDERED_STREAMS = """
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side): x + 1
"""
EARLY_READ = """
pinned.copy_(x, non_blocking=True)
assert not pinned.any()
torch.cuda.synchronize()
assert pinned.all()
"""
HOST_REGISTER = """
plain = torch.zeros(1000)
assert int(torch.cuda.cudart().cudaHostRegister(plain.data_ptr(), plain.nbytes, 0)) == 0
assert plain.is_pinned()
"""
FP16_SUMS = """
a = torch.cat([torch.full((8, 16), 128.0), torch.full((8, 16), 1 / 32)], 1).half().cuda().repeat(1, 2)
a[:, 32:48] *= -1
b = torch.ones(64, 8).half().cuda()
assert (a @ b == 1).all()
torch.backends.cuda.matmul.allow_fp16_accumulation = True
assert (a @ b == 0.5).all()  # The first half was lost beside 2048.
"""


def simulate(code, *options, **variables):
    command = [Path(__file__).with_name("cardsim"), *options, sys.executable, "-c", START + code]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=900)


def assert_clean(done):
    assert (done.returncode, done.stderr) == (0, "")


def test_correct_programs_get_the_cpus_values_and_no_finding():
    assert_clean(simulate(VALUES + ORDERED_STREAMS + EARLY_READ + HOST_REGISTER + FP16_SUMS))


def test_torch_raises_its_own_errors():
    code = """
with pytest.raises(RuntimeError, match="same device"): x + torch.ones(1000)
with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"): torch.empty(13 << 28, device="cuda")
"""
    done = simulate(code)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("code", "finding"),
    [
        ("with torch.cuda.stream(side): x + 1", "race between streams"),
        (ORDERED_STREAMS + "del x\ntorch.zeros(1000, device='cuda')", "race between streams"),
        ("x.copy_(pinned, non_blocking=True)\npinned += 1\ntorch.cuda.synchronize()", "overwritten"),
        ("torch.ones(1, device='cuda:1')", "contexts on two cards"),
    ],
    ids=["missing wait", "missing record_stream", "early reuse", "second context"],
)
def test_a_mistake_is_found(code, finding):
    done = simulate(code)
    assert done.returncode == FOUND, done.stderr
    assert finding in done.stderr


def test_a_dry_run_waits_as_long_as_the_card_would_work():
    code = """
for _ in range(200): x + 1
a = torch.empty(8192, 8192, device="cuda", dtype=torch.bfloat16)
start = time.perf_counter()
for _ in range(20): a @ a
torch.cuda.synchronize()
assert time.perf_counter() - start > 20 * 2 * 8192**3 / 25e12
"""
    assert_clean(simulate(code, "--dry"))


def test_compiled_and_in_place_kernels_count_what_they_read_and_write():
    code = """
import cardsim
big, fused = torch.empty(1 << 20, device="cuda"), torch.compile(lambda t: (t * 2).sin() + 1)
fused(big)
for work in (lambda: fused(big), lambda: big.mul_(2)):
    before = cardsim.counters()
    work()
    after = cardsim.counters()
    assert (after.launches - before.launches, after.bytes - before.bytes) == (1, 2 * big.nbytes)
"""
    assert_clean(simulate(code, "--triton"))


def test_held_memory_and_a_failing_host_register_can_be_provoked():
    code = """
uuid = f"GPU-{torch.cuda.get_device_properties(1).uuid}"
answer = subprocess.check_output(["nvidia-smi", "--query-gpu=uuid,memory.free", f"--id={uuid}"], text=True)
assert answer == f"{uuid}, {9 * 1024}\\n"
assert torch.cuda.mem_get_info()[0] > 11 << 30

plain = torch.zeros(1000)
assert int(torch.cuda.cudart().cudaHostRegister(plain.data_ptr(), plain.nbytes, 0)) != 0
assert pinned.is_pinned() and not plain.is_pinned()
"""
    assert_clean(simulate(code, CARDSIM_HELD_GIB="3", CARDSIM_FAIL_HOST_REGISTER="1"))
