# Every GPU of several machines that share OUT. Start the same command on each, under SLURM or torchrun.
defaults:
  - ddp
  - _self_

num_nodes: 2
