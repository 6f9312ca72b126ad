"""Making the teacher's targets use all prototypes. Otherwise both networks could agree on just one."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from dinov2_win.config import Config
from dinov2_win.method.targets import StartAllGather, StepLogits, sinkhorn_knopp, update_centers_

SINKHORN_BLOCKS = 4  # Sinkhorn-Knopp is done once the student has passed this many blocks.


class PrototypeBalancer:
    """Sets the bias of each step's targets, by centering or by Sinkhorn-Knopp. Both see the whole step."""

    def __init__(self, config: Config, device: torch.device, all_gather: StartAllGather) -> None:
        self._uses_centers = config.train.centering == "centering"
        self._all_gather = all_gather
        self._iterations: Iterator[None] = iter(())

        # Running means of the teacher's logits, for the class tokens and for the patches.
        heads = (config.dino, config.patch_head)
        self.centers = [torch.zeros(head.head_n_prototypes, device=device) for head in heads]

    def overlap_with(self, blocks: nn.Sequential) -> None:
        """Let Sinkhorn-Knopp go on after every other block, so that the GPU has work during its exchanges."""
        for block in blocks[1:SINKHORN_BLOCKS:2]:
            block.register_forward_hook(lambda *_: next(self._iterations, None))

    def start(self, logits: list[StepLogits]) -> None:
        """Begin on a step's logits: those of the class tokens, and those of the patches if there are any."""
        if self._uses_centers:
            for own, center in zip(logits, self.centers):
                own.set_bias(-center / own.temperature)  # which gives softmax((z - center) / temperature)
        else:
            self._iterations = sinkhorn_knopp(logits, self._all_gather)
            next(self._iterations)

    def finish(self) -> None:
        """Make the biases final."""
        for _ in self._iterations:
            pass

    def after_step(self, logits: list[StepLogits]) -> None:
        """Move the centers toward the step's mean logits."""
        if self._uses_centers:
            update_centers_(self.centers[: len(logits)], logits, self._all_gather)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the live centers. Stored checkpoints have these names, in this spelling."""
        return dict(zip(("centre.classes", "centre.patches"), self.centers, strict=True))
