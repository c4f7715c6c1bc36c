# The keys are the arguments of pvlight.calibrate, and `pvlight calibrate … --cfg job` lists them with their defaults.
defaults:
  - job
  - library_defaults
  - data: labelled
  - model: null # only for weights that were trained elsewhere
  - _self_
