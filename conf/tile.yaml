# The keys are the arguments of pvlight.tile, and `pvlight tile … --cfg job` lists them with their defaults.
defaults:
  - job
  - library_defaults
  - _self_
