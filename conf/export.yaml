# The keys are the arguments of pvlight.export, and `pvlight export … --cfg job` lists them with their defaults.
defaults:
  - job
  - library_defaults
  - data: labelled
  - _self_
