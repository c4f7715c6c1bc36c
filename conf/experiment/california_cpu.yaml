# @package _global_
# 224 px tiles of USGS orthoimagery, sized for two CPU cores.
defaults:
  - override /model: deeplabv3plus_resnet18

model:
  # A 224 px tile is 14 features wide. The outer taps of wider rates would see only padding.
  atrous_rates: [2, 4, 6]
data:
  gsd: 0.30
  group_pattern: "^([^-]+)-"
optimizer:
  learning_rate: 1.0e-3
trainer:
  max_epochs: 6
