# @package _global_
# 640 px tiles of the South Tyrol orthophoto, sized for two CPU cores.
defaults:
  - override /model: deeplabv3plus_resnet18

model:
  # A 160 px crop is 10 features wide. The outer taps of wider rates would stay untrained, and then
  # add noise on whole tiles.
  atrous_rates: [2, 3, 4]
data:
  gsd: 0.137
  group_pattern: "^([^-]+)-"
  crop_size: 160
optimizer:
  learning_rate: 1.0e-3
trainer:
  max_epochs: 10
