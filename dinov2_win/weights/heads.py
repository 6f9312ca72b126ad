"""Working out the shapes of the projection heads in a teacher file."""

import torch

from dinov2_win.errors import UserError
from dinov2_win.model.architecture import HeadShape
from dinov2_win.model.head import DINOHead
from dinov2_win.weights.backbone import BackboneWeights, Tensors


def head_shapes(weights: BackboneWeights, source: str) -> dict[str, HeadShape]:
    """Return the shapes of the heads that were read from `source`, by their sections in the config."""
    shapes = {}
    for section in ("dino", "ibot"):
        prefix = f"{section}_head."
        tensors = {name.removeprefix(prefix): x for name, x in weights.heads.items() if name.startswith(prefix)}
        is_needed = section == "dino" and bool(weights.heads)
        if tensors or is_needed:
            shape = _shape_of(tensors, weights.arch.embed_dim)
            if shape is None:
                raise UserError(f"The tensors {prefix}* in {source} do not make a whole DINOv2 head.")
            shapes[section] = shape
    return shapes


def _shape_of(tensors: Tensors, in_dim: int) -> HeadShape | None:
    prototypes = tensors.get("last_layer.weight_v")
    first_bias = tensors.get("mlp.0.bias", tensors.get("mlp.bias"))  # A single layer has no number.
    if prototypes is None or first_bias is None or prototypes.dim() != 2:
        return None
    n_prototypes, bottleneck_dim = prototypes.shape
    layers = sum(name.endswith(".bias") for name in tensors)
    shape = HeadShape(n_prototypes, bottleneck_dim, nlayers=layers, hidden_dim=first_bias.numel())

    with torch.device("meta"):
        expected = DINOHead(in_dim, shape).state_dict()
    fits = {name: x.shape for name, x in tensors.items()} == {name: x.shape for name, x in expected.items()}
    return shape if fits else None
