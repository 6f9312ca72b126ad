# Adapt a released model to your own images. This needs far fewer images and steps than training from scratch.
#   dinov2-win train --config finetune.yaml --init dinov2_vits14 --data FOLDER
# The architecture comes from --init, whatever `arch` and `patch_size` say below.
# Settings that are not named here keep their defaults. docs/configuration.md explains each one.
student:
  arch: vit_small
  patch_size: 14
  drop_path_rate: 0.0  # Stochastic depth is off.
teacher:
  momentum_teacher: 0.98  # The run is short, so the teacher must follow the student more quickly.
  teacher_temp: 0.04
dino:
  head_n_prototypes: 4096
optim:
  backbone_lr_mult: 0.15  # At the fresh heads' full rate, the backbone forgets what it knew.
  freeze_last_layer_epochs: 0
  weight_decay_end: 0.04
crops:
  global_crops_scale: [0.6, 1.0]  # The share of the image's area that a crop covers.
  local_crops_size: 98  # Crop sizes must be multiples of the patch size.
  local_crops_scale: [0.2, 0.6]
  local_crops_number: 2
train:
  batch_size_per_gpu: 32  # The micro-batch. It is split or joined with others to suit the memory.
  global_batch_size: 128  # Images in each step, on any number of cards. That is work for one, two or four.
  centering: sinkhorn_knopp  # Spreads each batch evenly over the prototypes.
  passes: 10  # How often each image is seen, within the limits on steps below.
  steps_min_max: [300, 20000]
