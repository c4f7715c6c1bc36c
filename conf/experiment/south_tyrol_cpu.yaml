# @package _global_
# 640 px tiles of the South Tyrol orthophoto.
defaults:
  - cpu
  - _self_

data:
  gsd: 0.137
  group_pattern: "^([^-]+)-"
