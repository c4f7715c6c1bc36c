# The settings of every command that runs a network.
device: auto # auto, cpu, cuda or mps
precision: auto # auto, 32, bf16 or 16
trust_checkpoint: false # open a checkpoint that holds pickled objects, which can run code
