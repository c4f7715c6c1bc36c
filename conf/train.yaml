defaults:
  - job
  - network
  - _self_
  - model: deeplabv3plus_resnet50
  - data: tiles
  - loss: focal_lovasz
  - optimizer: adamw
  - trainer: default
  - callbacks: default
  - logger: tensorboard
  - experiment: null

seed: 0
resume: false # go on from OUT/last.ckpt
init: null # a checkpoint whose weights to fine-tune
tile_size: null # side of the network's input in validation and prediction; null: the val tiles' own
tta: d4 # the mode that the last step calibrates, beside none
method: temperature # temperature, platt, isotonic or auto
