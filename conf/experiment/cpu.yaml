# @package _global_
# Ten minutes of fine-tuning the built-in model, on a CPU or any other device.
defaults:
  - override /model: builtin
  - override /loss: cross_entropy_dice

model:
  # These are used only if a DeepLab replaces the U-Net. Wider rates would reach past the crop.
  atrous_rates: [2, 3, 4]
data:
  crop_size: 128 # small crops give many steps, and keep most of each crop near PV
  shadows: 0.1
optimizer:
  learning_rate: 1.0e-3
encoder_lr_factor: 0.3
freeze_norms_after: 0.0 # pretrained batch norms keep the statistics that they come with
trainer:
  max_time: "00:00:10:00" # start-up and the final calibration take extra time
