# A tiny ViT on the bundled Fashion-MNIST images: a few minutes on a CPU, offline.
student:
  embed_dim: 96
  depth: 4
  num_heads: 3
  patch_size: 7
  drop_path_rate: 0.0
  layerscale: 1.0
teacher:
  momentum_teacher: 0.95
  teacher_temp: 0.04
dino:
  head_n_prototypes: 1024
  head_hidden_dim: 256
  head_bottleneck_dim: 64
optim:
  freeze_last_layer_epochs: 0
  layerwise_decay: 1.0
  patch_embed_lr_mult: 1.0
  weight_decay_end: 0.1
crops:
  global_crops_size: 28
  global_crops_scale: [0.6, 1.0]
  local_crops_size: 21
  local_crops_scale: [0.2, 0.6]
  local_crops_number: 2
train:
  dataset_path: FashionMNIST:split=TRAIN
  batch_size_per_gpu: 32
  global_batch_size: 64
  steps: 600
  centering: sinkhorn_knopp
evaluation:
  dataset_path: FashionMNIST:split=TEST
  knn_every: 200
