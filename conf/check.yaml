# The keys are the arguments of pvlight.check, and `pvlight check … --cfg job` lists them with their defaults.
defaults:
  - job
  - library_defaults
  - _self_
