out: run
device: auto
precision: '32'
trust_checkpoint: false
seed: 0
resume: false
init: tiny.ckpt
tile_size: null
tta: none
method: temperature
model:
  name: deeplabv3plus
  encoder: tu-resnet50.a1_in1k
  pretrained: true
  output_stride: 16
  atrous_rates:
  - 12
  - 24
  - 36
  decoder_channels: null
  mean:
  - 0.485
  - 0.456
  - 0.406
  std:
  - 0.229
  - 0.224
  - 0.225
  classes: 1
  gsd: null
  weights_key: null
data:
  root: few
  gsd: null
  group_pattern: null
  mask_suffix: null
  positive_values: null
  mask_threshold: null
  crop_size: null
  crops_on_pv: 0.5
  crops_on_errors: 0.25
  scale_jitter: 0.0
  batch_size: 8
  num_workers: null
loss:
  _target_: pvlight.models.losses.FocalLovaszLoss
  gamma: 2.0
  focal_weight: 1.0
  lovasz_weight: 1.0
optimizer:
  _target_: torch.optim.AdamW
  learning_rate: 0.001
  weight_decay: 0.01
trainer:
  max_epochs: 1
  max_steps: -1
  max_time: null
  devices: 1
  num_nodes: 1
  strategy: auto
  limit_train_batches: null
  limit_val_batches: null
  check_val_every_n_epoch: 1
  accumulate_grad_batches: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  enable_progress_bar: false
  enable_model_summary: false
callbacks:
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
logger:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  name: tensorboard
  version: ''
  default_hp_metric: false
