defaults:
  - labelled
  - _self_

crop_size: null # side of the training crops; null: the tile size
batch_size: 8
num_workers: null # null: none when the network runs on the CPU, else up to 4
