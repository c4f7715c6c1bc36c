# @package _global_
# The CPU recipe with a larger network and larger crops, for CUDA or MPS.
defaults:
  - override /model: unet_resnet50

data:
  crop_size: 192
  batch_size: 16
trainer:
  max_epochs: 60
