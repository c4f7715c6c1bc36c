# The keys are the arguments of pvlight.vectorize, and `pvlight vectorize … --cfg job` lists them with their defaults.
defaults:
  - job
  - library_defaults
  - _self_
