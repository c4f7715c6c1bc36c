defaults:
  - prediction
  - data: labelled
  - _self_

split: test
calibrate: null # true: require a calibration; false: use raw probabilities; null: use a calibration if there is one
