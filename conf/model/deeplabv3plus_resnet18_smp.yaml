# For weights trained on smp's own resnet18, whose parameters have other names than timm's.
defaults:
  - deeplabv3plus_resnet50
  - _self_

encoder: resnet18
