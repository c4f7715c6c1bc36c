# The built-in model's network: a U-Net on the first three of ConvNeXt-Atto's four stages.
defaults:
  - deeplabv3plus_resnet50
  - _self_

name: unet
encoder: tu-convnext_atto.d2_in1k
decoder_channels: [64, 32, 16, 8]
