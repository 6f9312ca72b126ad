# Train a ViT-B/14 (86 million parameters) from random weights on desktop cards:
#   dinov2-win train --config vitb14.yaml --data FOLDER
# It is twice as wide as ViT-S/14, and needs more memory and time.
# It uses the learning rates of the original's short recipe, and its length follows the size of the dataset.
# With few images, start from released weights instead: see finetune.yaml.
# Settings that are not named here keep their defaults. docs/configuration.md explains each one.
student:
  arch: vit_base
  patch_size: 14
  drop_path_rate: 0.2  # Stochastic depth, which counters overfitting.
teacher:
  momentum_teacher: 0.994  # The share of its own weights that the teacher keeps at each step.
crops:
  local_crops_size: 98  # Crop sizes must be multiples of the patch size.
train:
  batch_size_per_gpu: 32  # The micro-batch. It is split or joined with others to suit the memory.
  global_batch_size: 256  # Images in each step, on any number of cards.
  centering: sinkhorn_knopp  # Spreads each batch evenly over the prototypes.
  passes: 100  # How often each image is seen, within the limits on steps below.
  steps_min_max: [2000, 500000]
