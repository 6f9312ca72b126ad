"""A `torch.distributed` backend that carries CUDA tensors without NCCL, so that DDP and FSDP2 work on Windows.

Windows has no NCCL, and its Gloo crashes on CUDA tensors. So the ranks of one machine exchange data through host
memory that they all map and that their GPUs copy to and from directly. Between machines, Gloo carries CPU copies.

The path of one `dist.all_reduce(gradients)`:

1. Torch calls `HostProcessGroup.allreduce`, which wraps the work in a function and submits it.
2. The `Scheduler` runs that function after the group's earlier collectives, on the group's own CUDA stream. If the
   call is asynchronous, it does so on a thread of its own, so that the backward pass goes on meanwhile.
3. The `CallChecker` makes sure that all ranks made the same call. A mismatch raises, where it would otherwise hang.
4. The group flattens the tensor, and hands it to the `Transport` for its device type.
5. `SharedMemory.all_reduce` cuts it into pieces. For each piece, every rank copies its values into a slot of the
   shared segment, signals that it has, and adds up its peers' slots as their signals arrive.

       GPU 0 --copy--> [ rank 0's slots ] --copy--> GPU 1, which adds them to its own values
       GPU 1 --copy--> [ rank 1's slots ] --copy--> GPU 0, likewise

   With several machines, `TwoLevel` then reduces between their first ranks over Gloo, and hands the result out.

The files, in the order in which to read them:

    process_group.py   maps torch's many collectives onto a transport's four
    scheduling.py      decides when, on which thread and on which stream a collective runs
    call_check.py      checks that the ranks agree on each call
    transports.py      defines `Transport`, and implements it over Gloo and over two levels
    shm.py             implements it over shared memory: the slots and their protocol
    shm_sync.py        the counters by which ranks signal, from the host or from the GPU's stream
    wire.py            sums whose operands travel in half precision
    peer_monitor.py    notices that a rank on another machine has ended

`distributed/connect.py` chooses between NCCL and this backend, and creates the groups.
"""
