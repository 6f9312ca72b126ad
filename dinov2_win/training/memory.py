"""An estimate of one rank's peak memory. `benchmark` sets it beside what torch's memory tracker counts."""

import torch

from dinov2_win.config import Config
from dinov2_win.model.architecture import Architecture
from dinov2_win.training.losses import CHUNK_LOGITS
from dinov2_win.training.network import Network


class MemoryModel:
    def __init__(self, config: Config, ranks: int, dtype: torch.dtype, device_type: str) -> None:
        with torch.device("meta"):
            network = Network(config)
        self._config, self._ranks, self._size = config, ranks, dtype.itemsize
        self._chunk, self._drop_rates = CHUNK_LOGITS[device_type], network.drop_rates
        self._on_cpu = device_type == "cpu"
        self.parameters = sum(weight.numel() for weight in network.parameters())
        self._prototypes = sum(w.numel() for name, w in network.named_parameters() if name.endswith("weight_v"))

    def peak(self, strategy: str, recompute: bool, batch: int) -> int:
        """In bytes, for micro-batches of `batch` images. The peak comes at the loss, or at either end of backward."""
        count, whole, size = self.parameters, strategy == "ddp", self._size
        rounds = -(-self._config.global_batch // (batch * self._ranks))  # micro-batches for each rank
        held = count / (1 if whole else self._ranks)
        state = 16 * held + (size * count if strategy == "fsdp" else 0)  # student, teacher, two moments; gathered
        gradient = 4 * held + (4 * count if strategy == "fsdp" and rounds > 1 else 0)
        standing = gradient if rounds > 1 or (whole and self._ranks > 1) else 0  # there before backward starts
        # Backward keeps the weights that were cast, or had LayerScale folded in.
        altered = 0 if recompute else size * count * (1 if whole and size < 4 else 0.4)
        pixels, kept, block = self._backbone(recompute, batch)
        at_loss = standing + altered + kept + max(self._heads(batch), block)
        return int(state + (rounds + 1) * pixels + max(at_loss, gradient + block))

    def _backbone(self, recompute: bool, batch: int) -> tuple[float, float, float]:
        """The bytes of a micro-batch's crops, of what forward keeps, and of one block at work."""
        arch, crops = Architecture.from_config(self._config), self._config.crops
        local_grid, width = crops.local_crops_size // arch.patch_size, arch.embed_dim
        patches = batch * (2 * arch.grid**2 + crops.local_crops_number * local_grid**2)
        tokens = patches + batch * (2 + crops.local_crops_number) * (1 + arch.num_register_tokens)
        hidden = arch.hidden_dim * (2 if arch.ffn_layer == "swiglu" else 1)
        in_block = 9 * width + hidden * (1 if self._on_cpu else 2)  # a CPU does not keep it activated
        kept = 2 * width + sum(width if recompute else in_block * (1 - rate) for rate in self._drop_rates)
        pixels = patches * arch.patch_size**2 * arch.in_chans
        return self._size * pixels, self._size * tokens * kept, self._size * tokens * (in_block + hidden)

    def _heads(self, batch: int) -> float:
        config, dino, ibot = self._config, self._config.dino, self._config.ibot
        patches = (config.crops.global_crops_size // config.student.patch_size) ** 2
        masked = patches * ibot.mask_sample_probability * sum(ibot.mask_ratio_min_max)
        rows = batch * (masked + 2 + config.crops.local_crops_number)
        count = max(dino.head_n_prototypes, ibot.head_n_prototypes * ibot.separate_head)
        logits = 3 * min(self._chunk, rows * count) + 5 * batch * count
        hidden = rows * 2 * (dino.head_nlayers - 1) * dino.head_hidden_dim
        return self._size * hidden + 4 * (logits + 4 * self._prototypes)  # normalised twice, and two gradients
