# DPT needs one of timm's vision transformers as its encoder.
defaults:
  - deeplabv3plus_resnet50
  - _self_

name: dpt
encoder: tu-vit_small_patch16_224.augreg_in21k_ft_in1k
mean: [0.5, 0.5, 0.5]
std: [0.5, 0.5, 0.5]
