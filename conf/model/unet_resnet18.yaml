# A U-Net for CPUs. It predicts at full resolution, and omits the encoder's last stage, which holds 3/4 of the weights.
defaults:
  - deeplabv3plus_resnet18
  - _self_

name: unet
decoder_channels: [64, 32, 16, 16]
