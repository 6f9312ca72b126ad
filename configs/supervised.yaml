# Fine-tune a backbone and its head on labels or masks. `fit` takes the architecture and the size from --weights.
#   dinov2-win fit --train-backbone --weights dinov2_vits14 --data FOLDER --output-dir MODEL
# Settings that are not named here keep their defaults. docs/configuration.md explains each one.
student:
  arch: vit_small
  patch_size: 14
  drop_path_rate: 0.0  # Stochastic depth would show the head other features than it was fitted on.
  rope_rescale: 1  # So would stretched rotary positions.
optim:
  base_lr: 2.83e-3  # The head's rate is then 5e-4 for 32 images a step.
  backbone_lr_mult: 0.125  # The last block's is 5e-5.
  layerwise_decay: 0.8
  patch_embed_lr_mult: 1.0
  weight_decay: 0.05
  weight_decay_end: 0.05
  clip_grad: 1.0
  min_lr: 0
crops:
  global_crops_scale: [0.9, 1.0]  # The share of the image's area that a crop covers. A smaller one may lose the evidence.
  local_crops_number: 0
augment:  # A label may depend on color or on sharpness, so those stay as they are.
  color_jitter: 0.0
  grayscale: 0.0
  blur: 0.0
  solarize: 0.0
train:
  method: supervised
  batch_size_per_gpu: 16  # The micro-batch. It is split or joined with others to suit the memory.
  global_batch_size: 32  # Images in each step, on any number of cards. That is work for one or two.
  passes: 20  # How often each image is seen, within the limits on steps below.
  steps_min_max: [100, 20000]
