# @package _global_
# A recipe that trains in about 40 minutes on two CPU cores, for imagery of 20 to 30 cm per pixel.
defaults:
  - override /model: unet_resnet18

model:
  # These are used only if a DeepLab replaces the U-Net. Wider rates would reach past the crop.
  atrous_rates: [2, 3, 4]
data:
  crop_size: 96 # small crops give many steps, and keep most of each crop near PV
optimizer:
  learning_rate: 1.0e-3
trainer:
  max_time: "00:00:35:00" # start-up and the final calibration take extra time
