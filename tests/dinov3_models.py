"""DINOv3 models with random weights, from transformers and from timm, and their files in Meta's layout."""

import re

import torch

WIDTH = 128


def randomized(model):
    """Fresh weights have zero biases and tiny gammas, which would hide any fault in a block."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim in (2, 4):
            weight.data.normal_(std=weight[0].numel() ** -0.5)
        elif re.search(r"norm\d?\.weight|lambda1|gamma", name):
            weight.data.normal_(1, 0.2)
        else:
            weight.data.normal_(std=0.3)
    return model.eval()


def of_transformers(is_gated=False, width=WIDTH, **settings):
    from transformers import DINOv3ViTConfig, DINOv3ViTModel

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 2, "num_attention_heads": 2}
    kind = {"num_register_tokens": 4, "use_gated_mlp": is_gated, "hidden_act": "silu" if is_gated else "gelu"}
    return randomized(DINOv3ViTModel(DINOv3ViTConfig(**sizes | kind | settings)))


def of_timm(is_gated=False, suffix="_qkvb"):
    import timm

    name = f"vit_small{'_plus' if is_gated else ''}_patch16_dinov3{suffix}"
    return randomized(timm.create_model(name, embed_dim=WIDTH, depth=2, num_heads=2, global_pool="token"))


def as_meta_saves_it(model):
    """Return the tensors of a model of transformers, with rounded periods and with junk in the masked key bias."""
    theirs = {name.removeprefix("model."): tensor for name, tensor in model.state_dict().items()}
    width = model.config.hidden_size
    head_dim = width // model.config.num_attention_heads
    ffn = ("w1", "w2", "w3") if model.config.use_gated_mlp else ("", "fc1", "fc2")
    names = {
        "embeddings.register_tokens": "storage_tokens",
        "embeddings.patch_embeddings": "patch_embed.proj",
        "embeddings.": "",
        "layer.": "blocks.",
        "attention.o_proj": "attn.proj",
        "layer_scale1.lambda1": "ls1.gamma",
        "layer_scale2.lambda1": "ls2.gamma",
    } | dict(zip(("gate_proj", "up_proj", "down_proj"), ffn))
    tensors = {"rope_embed.periods": (100 ** (4 * torch.arange(head_dim // 4) / head_dim)).bfloat16()}
    for name, tensor in theirs.items():
        for old, new in names.items():
            name = name.replace(old, new)
        tensors[name] = tensor[0] if name == "mask_token" else tensor
    for block in (f"blocks.{index}." for index in range(model.config.num_hidden_layers)):
        tensors[f"{block}attention.k_proj.bias"] = torch.randn(width)
        for part in ("weight", "bias"):
            thirds = [tensors.pop(f"{block}attention.{letter}_proj.{part}") for letter in "qkv"]
            tensors[f"{block}attn.qkv.{part}"] = torch.cat(thirds)
        tensors[f"{block}attn.qkv.bias_mask"] = torch.tensor([1.0, 0.0, 1.0]).repeat_interleave(width)
    return tensors


def save_small(folder, is_beyond_fp16=False):
    """Save a model for the tiny config. Beyond fp16, one channel of its registers is as in the releases, or larger."""
    model = of_transformers(width=32, patch_size=8)
    if is_beyond_fp16:
        model.embeddings.register_tokens.data[..., 0] = 1e5
    model.save_pretrained(folder)
    return folder
