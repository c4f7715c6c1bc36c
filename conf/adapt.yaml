# The keys are the arguments of pvlight.adapt, and `pvlight adapt … --cfg job` lists them with their defaults.
defaults:
  - job
  - library_defaults
  - _self_
