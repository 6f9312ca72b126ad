# The paper's last stage: a short run at a high resolution, for tasks that need fine detail.
#   dinov2-win train --config highres.yaml --init RUN --data FOLDER
# The architecture and the heads come from --init. Repeat that run's `augment` and `adapt` settings, if it had any.
# Settings that are not named here keep their defaults. docs/configuration.md explains each one.
student:
  arch: vit_small
  patch_size: 14
  keep_heads: true
  drop_path_rate: 0.0  # Stochastic depth is off.
teacher:
  momentum_teacher: 0.98  # The run is short, so the teacher must follow the student more quickly.
  teacher_temp: 0.04
dino:
  head_n_prototypes: 4096  # For weights that bring no heads.
optim:
  base_lr: 0.0004  # A tenth of the earlier stage's rate.
  backbone_lr_mult: 0.25  # The heads are trained already, so the backbone needs less protection from them.
  freeze_last_layer_epochs: 0
  weight_decay_end: 0.04
crops:
  global_crops_size: 518  # Crop sizes must be multiples of the patch size.
  global_crops_scale: [0.6, 1.0]  # The share of the image's area that a crop covers.
  local_crops_size: 98
  local_crops_scale: [0.2, 0.6]
  local_crops_number: 2
train:
  batch_size_per_gpu: 32  # The micro-batch. It is split or joined with others to suit the memory.
  global_batch_size: 128  # Images in each step, on any number of cards. That is work for one, two or four.
  centering: sinkhorn_knopp  # Spreads each batch evenly over the prototypes.
  passes: 2  # How often each image is seen, within the limits on steps below.
  steps_min_max: [100, 10000]
