# The keys are the arguments of pvlight.measure, and `pvlight measure … --cfg job` lists them with their defaults.
defaults:
  - job
  - library_defaults
  - _self_
