# Every GPU of one machine. On the CPU, set trainer.devices to the number of processes.
defaults:
  - default
  - _self_

strategy: ddp
devices: auto
