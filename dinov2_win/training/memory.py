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
        """In bytes, for micro-batches of `batch` images."""
        rounds = -(-self._config.global_batch // (batch * self._ranks))  # micro-batches for each rank
        return int(self._weights(strategy, recompute, rounds) + self._activations(recompute, batch, rounds))

    def _weights(self, strategy: str, recompute: bool, rounds: int) -> float:
        count, whole = self.parameters, strategy == "ddp"
        state = 20 * count / (1 if whole else self._ranks)  # student, gradient, two moments and teacher
        gathered = (self._size + 4 * (rounds > 1)) * count if strategy == "fsdp" else 0
        # Backward keeps the weights that were cast, or had LayerScale folded in.
        altered = 0 if recompute else self._size * count * (1 if whole and self._size < 4 else 0.4)
        return state + gathered + altered + 4 * 4 * self._prototypes  # normalised twice, and two gradients

    def _activations(self, recompute: bool, batch: int, rounds: int) -> float:
        config, arch = self._config, Architecture.from_config(self._config)
        crops, ibot, width = config.crops, config.ibot, arch.embed_dim
        local_grid, extra = crops.local_crops_size // arch.patch_size, 1 + arch.num_register_tokens
        patches = batch * (2 * arch.grid**2 + crops.local_crops_number * local_grid**2)
        tokens = patches + batch * (2 + crops.local_crops_number) * extra
        hidden = arch.hidden_dim * (2 if arch.ffn_layer == "swiglu" else 1)
        in_block = tokens * (9 * width + hidden * (1 if self._on_cpu else 2))  # a CPU does not keep it activated
        blocks = [in_block * (1 - rate) for rate in self._drop_rates]
        kept = arch.depth * tokens * width + max(blocks) if recompute else sum(blocks)
        pixels = (rounds + 1) * patches * arch.patch_size**2 * arch.in_chans

        masked = 2 * batch * arch.grid**2 * ibot.mask_sample_probability * sum(ibot.mask_ratio_min_max) / 2
        rows = masked + batch * (2 + crops.local_crops_number)
        heads = rows * 2 * (config.dino.head_nlayers - 1) * config.dino.head_hidden_dim
        count = max(config.dino.head_n_prototypes, ibot.head_n_prototypes * ibot.separate_head)
        logits = 3 * min(self._chunk, rows * count) + 5 * batch * count
        return self._size * (kept + 3 * tokens * width + pixels + heads) + 4 * logits
