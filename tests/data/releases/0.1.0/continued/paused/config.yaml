# The settings of this run, written by dinov2_win at every start.
version: 1
student:
  arch: vit_small
  embed_dim: 16
  depth: 2
  num_heads: 2
  patch_size: 4
  in_chans: 3
  drop_path_rate: 0.0
  drop_path_uniform: true
  layerscale: 1.0e-05
  pretrained_weights: scratch/paused
  ffn_layer: mlp
  qkv_bias: true
  proj_bias: true
  ffn_bias: true
  num_register_tokens: 0
  interpolate_antialias: false
  interpolate_offset: 0.1
teacher:
  momentum_teacher: 0.99
  final_momentum_teacher: 1.0
  warmup_teacher_temp: 0.04
  teacher_temp: 0.04
  warmup_teacher_temp_epochs: 30.0
dino:
  loss_weight: 1.0
  head_n_prototypes: 32
  head_bottleneck_dim: 8
  head_nlayers: 3
  head_hidden_dim: 16
  koleo_loss_weight: 0.1
ibot:
  loss_weight: 1.0
  head_n_prototypes: 65536
  head_bottleneck_dim: 256
  head_nlayers: 3
  head_hidden_dim: 2048
  mask_sample_probability: 0.5
  mask_ratio_min_max:
  - 0.1
  - 0.5
  separate_head: false
optim:
  epochs: 100
  warmup_epochs: 10.0
  base_lr: 0.004
  min_lr: 1.0e-06
  scaling_rule: sqrt_wrt_1024
  weight_decay: 0.04
  weight_decay_end: 0.04
  clip_grad: 3.0
  freeze_last_layer_epochs: 0.0
  freeze_backbone_epochs: 0.0
  backbone_lr_mult: 0.1
  patch_embed_lr_mult: 0.2
  layerwise_decay: 0.9
  adamw_beta1: 0.9
  adamw_beta2: 0.999
crops:
  global_crops_size: 24
  global_crops_scale:
  - 0.6
  - 1.0
  local_crops_size: 12
  local_crops_scale:
  - 0.2
  - 0.6
  local_crops_number: 2
  blur_probabilities:
  - 0.0
  - 0.9
  - 0.5
data:
  mean:
  - 0.485
  - 0.456
  - 0.406
  std:
  - 0.229
  - 0.224
  - 0.225
  value_range: null
  max_pixels: 120000000
  max_damaged_fraction: 0.05
train:
  dataset_path: train
  output_dir: /tmp/tmpvklndifl/run
  batch_size_per_gpu: 4
  global_batch_size: 4
  OFFICIAL_EPOCH_LENGTH: 1250
  steps: 9
  passes: 10.0
  steps_min_max:
  - 300
  - 20000
  seed: 0
  centering: sinkhorn_knopp
  precision: auto
  attention: auto
  activation_checkpointing: null
  compile: null
  num_workers: null
  checkpoint_every: 3750
  keep_checkpoints: 3
  log_every: 1
evaluation:
  dataset_path: ''
  knn_every: null
  max_images: 20000
  image_size: null
  crop_fraction: null
  eval_period_iterations: 12500
parallel:
  strategy: auto
  backend: auto
  balance: true
  stream_signals: null
  timeout: 600.0
