# Small enough for a step in milliseconds, with every feature of the method switched on.
student: {embed_dim: 32, depth: 2, num_heads: 2, patch_size: 4, drop_path_rate: 0.3, layerscale: 0.5, num_register_tokens: 1}
dino: {head_n_prototypes: 64, head_hidden_dim: 32, head_bottleneck_dim: 16}
ibot: {separate_head: true, head_n_prototypes: 48, head_hidden_dim: 32, head_bottleneck_dim: 8}
teacher: {momentum_teacher: 0.8}
optim: {base_lr: 0.02}
crops: {global_crops_size: 16, local_crops_size: 8, local_crops_number: 2}
train: {batch_size_per_gpu: 4, steps: 8, log_every: 1}
