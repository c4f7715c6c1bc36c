defaults:
  - prediction
  - data: labelled
  - _self_

split: test
calibrate: null # true insists on a record, false goes without, null uses one if there is one
