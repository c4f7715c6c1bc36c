# For CPUs. It draws every pixel itself, and leaves out the encoder's last stage, which holds 3/4 of its weights.
defaults:
  - deeplabv3plus_resnet18
  - _self_

name: unet
decoder_channels: [64, 32, 16, 16]
