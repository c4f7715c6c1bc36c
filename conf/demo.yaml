defaults:
  - train
  - _self_
  - override /model: unet_resnet18

model:
  pretrained: false
  atrous_rates: [1, 2, 3] # used only if a DeepLab replaces the U-Net
data:
  root: ${out}/data
  gsd: 0.2
  group_pattern: "^([^-]+)-"
  crop_size: 96
optimizer:
  learning_rate: 2.0e-3
trainer:
  max_epochs: 4
