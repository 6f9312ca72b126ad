"""DDP and FSDP2 in any PyTorch script, on Windows too: python examples/distributed.py"""

import tempfile

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dinov2_win


def main(rank: int, ranks: int, folder: str) -> None:
    """Train one small model with DDP and one with FSDP2, as one of `ranks` processes that meet in `folder`."""
    device = dinov2_win.init_distributed(rank, ranks, url=folder)  # under torchrun or srun: no arguments
    torch.manual_seed(rank)
    replicated = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2).to(device))
    mesh = init_device_mesh(device.type, (ranks,))
    sharded = fully_shard(torch.nn.Linear(8, 2).to(device), mesh=mesh)

    for name, model in (("DDP", replicated), ("FSDP2", sharded)):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
        for _ in range(60):
            x = torch.randn(32, 8, device=device)
            loss = (model(x) - x[:, :2]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        # The line and its end are one write, so that the ranks' lines do not mix.
        print(f"{name} on rank {rank}: loss {loss.item():.4f}\n", end="")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as meeting_place:
        torch.multiprocessing.spawn(main, args=(2, meeting_place), nprocs=2)
