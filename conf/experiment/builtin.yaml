# @package _global_
# The recipe of the built-in model, for a network that must work in regions that it has not seen.
defaults:
  - override /model: unet_convnext_atto
  - override /loss: cross_entropy_dice

model:
  gsd: 0.2
data:
  crop_size: 96
  scale_jitter: 0.35
  colour_jitter: 0.4
  shadows: 0.2
  decoys: 0.35
  dark_modules: 0.2
  pasted_arrays: 0.1
optimizer:
  learning_rate: 1.5e-3
  weight_decay: 0.05
encoder_lr_factor: 0.3
freeze_norms_after: 0.5
tile_size: 384
tta: none
trainer:
  limit_train_batches: 500 # the crops on false positives are chosen anew for each epoch
  check_val_every_n_epoch: 4
  gradient_clip_val: 1.0
