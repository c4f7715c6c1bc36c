name: deeplabv3plus
encoder: tu-resnet50.a1_in1k
pretrained: true # ImageNet weights from the Hugging Face hub
output_stride: 16
atrous_rates: [12, 24, 36]
decoder_channels: null # a U-Net's widths, deepest first, one per encoder stage; null: smp's five stages
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
classes: 1 # channels of the head: 1, or 2 for background and PV
gsd: null # metres per pixel that the network works at; null: the tiles' own
weights_key: null # which network to take from a checkpoint that holds several
