# The paper's recipe for ViT-L/14 (300 million parameters) on ImageNet-22k: 625,000 steps.
# Its published run used 96 cards, and train.global_batch_size=3072 gives that batch on any number.
# It is a job for a cluster. On a desktop, see finetune.yaml or vits14.yaml.
# Settings that are not named here keep their defaults. docs/configuration.md explains each one.
student:
  arch: vit_large
  patch_size: 14
  drop_path_rate: 0.4  # Stochastic depth, which counters overfitting.
  ffn_layer: swiglufused  # The gated kind of feed-forward layer.
teacher:
  momentum_teacher: 0.994  # The share of its own weights that the teacher keeps at each step.
dino:
  head_n_prototypes: 131072
  head_bottleneck_dim: 384
ibot:
  separate_head: true  # The loss on patches has a head of its own.
  head_n_prototypes: 131072
optim:
  epochs: 500  # Of 1,250 steps each, whatever the dataset.
  warmup_epochs: 80
  base_lr: 2.0e-4
  weight_decay_end: 0.2
  layerwise_decay: 1.0
crops:
  local_crops_size: 98  # Crop sizes must be multiples of the patch size.
train:
  batch_size_per_gpu: 32  # The micro-batch. It is split or joined with others to suit the memory.
  centering: sinkhorn_knopp  # Spreads each batch evenly over the prototypes.
