# The keys are the arguments of pvlight.draw_sample, and `pvlight sample … --cfg job` lists them with their defaults.
defaults:
  - job
  - library_defaults
  - _self_
