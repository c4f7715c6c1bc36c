# What calibrate, evaluate and vectorize share. A null is filled in from the checkpoint.
defaults:
  - job
  - _self_

checkpoint: ???
trust_checkpoint: false # open a checkpoint that holds pickled objects, which can run code
tta: null # none, flips, rot4 or d4; null: the mode last calibrated, else d4
tile_size: null
method: null # temperature or platt
threshold: max-iou # a number, or the name of an operating point
