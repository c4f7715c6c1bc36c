# The keys are the arguments of pvlight.evaluate, and `pvlight evaluate … --cfg job` lists them with their defaults.
defaults:
  - job
  - library_defaults
  - data: labelled
  - _self_
