defaults:
  - labelled
  - _self_

crop_size: null # side of the training crops; null: the tile size
crops_on_pv: 0.5 # the share of them that is drawn on PV
crops_on_errors: 0.25 # and where the network last saw PV that is not there
scale_jitter: 0.0 # they are enlarged or shrunk by up to 1 plus this
batch_size: 8
num_workers: null # null: none when the network runs on the CPU, else up to 4
