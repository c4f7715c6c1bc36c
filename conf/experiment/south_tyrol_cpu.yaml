# @package _global_
# 640 px tiles of the South Tyrol orthophoto.
defaults:
  - cpu
  - _self_

data:
  gsd: 0.137
  group_pattern: "^([^-]+)-"
  crop_size: 128
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 2 # val has over half as many pixels as train
