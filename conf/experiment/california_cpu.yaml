# @package _global_
# 224 px tiles of USGS orthoimagery.
defaults:
  - cpu
  - _self_

data:
  gsd: 0.30
  group_pattern: "^([^-]+)-"
