defaults:
  - labelled
  - _self_

crop_size: null # side of the training crops; null: the tile size
crops_on_pv: 0.5 # the share of the crops that is placed on PV
crops_on_errors: 0.25 # the share that is placed on the network's latest false positives
scale_jitter: 0.0 # crops are enlarged or shrunk by a factor of up to 1 plus this
colour_jitter: 0.25 # brightness, contrast, gamma and saturation change by a factor of up to 1 plus this
shadows: 0.0 # the share of the crops on which a shadow is cast, and the share whose shadows are tinted
decoys: 0.0 # the share that gets a rectangle of grey roofing, which is not PV
dark_modules: 0.0 # the share whose PV is darkened, as all-black modules are
pasted_arrays: 0.0 # the share onto which the PV of another crop is pasted
batch_size: 8
num_workers: null # null: none when the network runs on the CPU, else up to 4
