defaults:
  - job
  - data: labelled
  - _self_

checkpoint: ???
int8: false # quantize on the train split of data.root, and calibrate anew on its val split
probabilities: false # for other programs: the graph ends in calibrated probabilities
data:
  root: null

# A null is filled in from the checkpoint.
tile_size: null # only with int8 or probabilities
method: null # temperature, platt or isotonic
threshold: null # only with int8 or probabilities: a number, or the name of an operating point
trust_checkpoint: false # open a checkpoint that holds pickled objects, which can run code
