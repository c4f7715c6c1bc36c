# What the jobs that run a network share.
device: auto # auto, cpu, cuda or mps
precision: auto # auto, 32, bf16 or 16
trust_checkpoint: false # open a checkpoint that holds pickled objects, which can run code
