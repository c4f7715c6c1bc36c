# @package _global_
# 224 px tiles of USGS orthoimagery, sized for two CPU cores.
defaults:
  - override /model: deeplabv3plus_resnet18

model:
  # A 128 px crop is 8 features wide. The outer taps of wider rates would stay untrained.
  atrous_rates: [2, 3, 4]
data:
  gsd: 0.30
  group_pattern: "^([^-]+)-"
  crop_size: 128 # three times the steps of whole tiles, in the same time
optimizer:
  learning_rate: 1.0e-3
trainer:
  max_epochs: 7
