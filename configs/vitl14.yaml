# The paper's ViT-L/14 recipe for ImageNet-22k.
# Its published run used 96 cards: train.global_batch_size=3072 gives that batch on any number.
student:
  arch: vit_large
  patch_size: 14
  drop_path_rate: 0.4
  ffn_layer: swiglufused
teacher:
  momentum_teacher: 0.994
dino:
  head_n_prototypes: 131072
  head_bottleneck_dim: 384
ibot:
  separate_head: true
  head_n_prototypes: 131072
optim:
  epochs: 500
  warmup_epochs: 80
  base_lr: 2.0e-4
  weight_decay_end: 0.2
  layerwise_decay: 1.0
crops:
  local_crops_size: 98
train:
  batch_size_per_gpu: 32
  centering: sinkhorn_knopp
