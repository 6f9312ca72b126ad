# A first run, to see that everything works: a tiny model learns from the bundled Fashion-MNIST pictures of clothes.
#   dinov2-win train --config demo.yaml
# It takes a few minutes on a CPU, and downloads nothing.
# Settings that are not named here keep their defaults. docs/configuration.md explains each one.
student:
  embed_dim: 96  # A width of 96 and 4 blocks make about half a million parameters.
  depth: 4
  num_heads: 3
  patch_size: 7
  drop_path_rate: 0.0  # Stochastic depth is off.
  layerscale: 1.0
teacher:
  momentum_teacher: 0.95  # The run is short, so the teacher must follow the student more quickly.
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
  global_crops_scale: [0.6, 1.0]  # The share of the image's area that a crop covers.
  local_crops_size: 21  # Crop sizes must be multiples of the patch size.
  local_crops_scale: [0.2, 0.6]
  local_crops_number: 2
train:
  dataset_path: FashionMNIST:split=TRAIN
  batch_size_per_gpu: 32  # The micro-batch. It is split or joined with others to suit the memory.
  global_batch_size: 64  # Images in each step, on any number of cards.
  steps: 600
  centering: sinkhorn_knopp  # Spreads each batch evenly over the prototypes.
evaluation:
  dataset_path: FashionMNIST:split=TEST
  knn_every: 200  # Steps between scores on those test images.
