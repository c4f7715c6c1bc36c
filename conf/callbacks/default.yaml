calibration:
  _target_: pvlight.CalibrationCallback
  ignore_index: 255
  method: ${method}
best:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  filename: best
  monitor: val/iou
  mode: max
  save_on_train_epoch_end: false
  enable_version_counter: false
last:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  filename: last
  save_on_train_epoch_end: true
  enable_version_counter: false
