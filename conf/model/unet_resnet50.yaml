defaults:
  - deeplabv3plus_resnet50
  - _self_

name: unet
