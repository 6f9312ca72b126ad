# The original's short ImageNet-1k recipe. Its values are the schema's defaults.
# Its published run used 32 cards: train.global_batch_size=2048 gives that batch on any number.
student:
  arch: vit_large
  patch_size: 16
