# The settings that calibrate, evaluate and vectorize share. A null is filled in from the checkpoint.
defaults:
  - job
  - network
  - _self_

checkpoint: ???
tta: null # none, flips, rot4, d4 or adaptive (not in calibrate); null: the mode last calibrated, else d4
tile_size: null
method: null # temperature, platt or isotonic
threshold: null # a number, or the name of an operating point; null: τ*
