# The default callbacks, and an end to the run once val/iou no longer rises.
defaults:
  - default
  - _self_

early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: ${callbacks.best.monitor}
  mode: ${callbacks.best.mode}
  patience: 5 # validations
  min_delta: 0.0
  check_on_train_epoch_end: false
