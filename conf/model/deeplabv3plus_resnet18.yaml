defaults:
  - deeplabv3plus_resnet50
  - _self_

encoder: tu-resnet18.a1_in1k
