# Continue from released weights: train --config finetune.yaml --init dinov2_vits14 --data FOLDER
# The architecture comes from --init. The backbone learns at a tenth of the fresh heads' rate:
# at the full rate it forgets what it knew.
student:
  arch: vit_small
  patch_size: 14
  drop_path_rate: 0.0
teacher:
  momentum_teacher: 0.99
  teacher_temp: 0.04
dino:
  head_n_prototypes: 4096
optim:
  backbone_lr_mult: 0.1
  freeze_last_layer_epochs: 0
  weight_decay_end: 0.04
crops:
  global_crops_scale: [0.6, 1.0]
  local_crops_size: 98
  local_crops_scale: [0.2, 0.6]
  local_crops_number: 2
train:
  batch_size_per_gpu: 32
  centering: sinkhorn_knopp
  passes: 10
  steps_min_max: [300, 20000]
