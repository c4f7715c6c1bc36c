# @package _global_
# The best that two CPU cores train in about 40 minutes, for imagery of 20 to 30 cm.
defaults:
  - override /model: unet_resnet18

model:
  # For a DeepLab in the U-Net's place. The outer taps of wider rates would reach past the crop.
  atrous_rates: [2, 3, 4]
data:
  crop_size: 96 # many small steps, and most of each crop near PV
optimizer:
  learning_rate: 1.0e-3
trainer:
  max_time: "00:00:35:00" # start-up and calibration come on top
