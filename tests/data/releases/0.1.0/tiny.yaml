student: {embed_dim: 16, depth: 2, num_heads: 2, patch_size: 4, drop_path_rate: 0.3, layerscale: 0.5}
dino: {head_n_prototypes: 32, head_hidden_dim: 16, head_bottleneck_dim: 8}
teacher: {momentum_teacher: 0.8}
optim: {base_lr: 0.01}
crops: {global_crops_size: 16, local_crops_size: 8, local_crops_number: 2}
train: {batch_size_per_gpu: 4, global_batch_size: 8, log_every: 1}
