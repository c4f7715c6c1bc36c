# For weights trained on smp's own resnet50, whose parameters have other names than timm's.
defaults:
  - deeplabv3plus_resnet50
  - _self_

encoder: resnet50
