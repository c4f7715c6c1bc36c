# The keys are the arguments of pvlight.estimate, and `pvlight estimate … --cfg job` lists them with their defaults.
defaults:
  - job
  - library_defaults
  - _self_
