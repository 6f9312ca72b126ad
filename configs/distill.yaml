# Teach a small model what a large one knows: adapt the large one, and deploy the small one.
#   dinov2-win train --config distill.yaml --teacher RUN --data FOLDER
# The student is a fresh ViT-S/14. To start from the released one, add: --init dinov2_vits14 optim.backbone_lr_mult=0.4
# Settings that are not named here keep their defaults. docs/configuration.md explains each one.
student:
  arch: vit_small
  patch_size: 14
  drop_path_rate: 0.0  # Stochastic depth is off.
  layerscale: 1.0
teacher:
  momentum_teacher: 0.9  # The student's average makes no targets here. It only smooths the result.
  final_momentum_teacher: 0.99
  teacher_temp: 0.04
ibot:
  mask_ratio_min_max: [0.5, 0.5]  # Only a teacher without heads has patches hidden from its student.
optim:
  base_lr: 0.001
  warmup_epochs: 5
  freeze_backbone_epochs: 5  # Fresh heads or projectors learn alone at first.
  freeze_last_layer_epochs: 0
  layerwise_decay: 1.0
  patch_embed_lr_mult: 1.0
  weight_decay: 0.05
  weight_decay_end: 0.05
  min_lr: 1.0e-5
crops:
  global_crops_scale: [0.6, 1.0]  # The share of the image's area that a crop covers.
  local_crops_size: 98  # Crop sizes must be multiples of the patch size.
  local_crops_scale: [0.2, 0.6]
  local_crops_number: 2  # A teacher without heads has no use for them.
train:
  batch_size_per_gpu: 32  # The micro-batch. It is split or joined with others to suit the memory.
  global_batch_size: 128  # Images in each step, on any number of cards. That is work for one, two or four.
  centering: sinkhorn_knopp  # Spreads each batch evenly over the prototypes.
  passes: 100  # How often each image is seen, within the limits on steps below.
  steps_min_max: [1000, 500000]
