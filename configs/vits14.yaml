# ViT-S/14 from scratch on desktop cards: the short recipe's rates, with a length that follows the dataset.
student:
  arch: vit_small
  patch_size: 14
  drop_path_rate: 0.1
teacher:
  momentum_teacher: 0.994
crops:
  local_crops_size: 98
train:
  batch_size_per_gpu: 32
  global_batch_size: 256
  centering: sinkhorn_knopp
  passes: 100
  steps_min_max: [2000, 500000]
