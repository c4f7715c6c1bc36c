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
resume: false # resume from OUT/last.ckpt
init: null # a checkpoint whose weights to fine-tune
tile_size: null # side of the network's input in validation and prediction; null: the size of the val tiles
tta: d4 # the TTA mode that is calibrated after training, in addition to none
method: temperature # temperature, platt, isotonic or auto
