defaults:
  - job
  - _self_

map: ??? # the folder of a map that vectorize wrote
plots: 100 # in all, including those of a review that OUT already holds
seed: 0 # a review that OUT already holds keeps its own
