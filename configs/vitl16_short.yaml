# The original's short recipe for ViT-L/16 (300 million parameters) on ImageNet-1k: 125,000 steps.
# Its published run used 32 cards, and train.global_batch_size=2048 gives that batch on any number.
# Its values are the defaults of all settings, which docs/configuration.md explains.
student:
  arch: vit_large
  patch_size: 16
