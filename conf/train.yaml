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
encoder_lr_factor: 1.0 # the encoder's learning rate, as a share of optimizer.learning_rate
freeze_norms_after: 0.1 # the share of the run after which the batch norms keep their statistics; 1: never
resume: false # resume from OUT/last.ckpt
init: null # a checkpoint whose weights to fine-tune, or builtin
tile_size: null # side of the network's input in validation and prediction; null: the size of the val tiles
tta: d4 # the TTA mode that is calibrated after training, in addition to none
method: auto # auto, temperature, platt or isotonic
