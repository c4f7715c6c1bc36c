# The built-in model, to fine-tune. If other model.* settings change the network, it starts from ImageNet.
defaults:
  - unet_convnext_atto
  - _self_

pretrained: builtin
