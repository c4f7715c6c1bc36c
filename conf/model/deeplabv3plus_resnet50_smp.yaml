# For weights trained on smp's own resnet50, which shares no key with timm's.
defaults:
  - deeplabv3plus_resnet50
  - _self_

encoder: resnet50
