defaults:
  - prediction
  - data: labelled
  - model: null # only for weights that were trained elsewhere
  - _self_

split: val
tta: d4
method: temperature # temperature, platt, isotonic or auto
