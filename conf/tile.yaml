defaults:
  - job
  - imagery
  - _self_

labels: null # a vector file of the arrays' polygons
aoi: null # a vector file of the area in which every array is labelled; null: the whole image
tile_size: null # in pixels; null: about 50 m
group_size_m: 100.0 # the rough side of a block of tiles; each block goes into one split
seed: 0 # the seed of the split
