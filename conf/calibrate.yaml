defaults:
  - prediction
  - data: labelled
  - _self_

split: val
tta: d4
method: temperature
