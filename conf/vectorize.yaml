defaults:
  - prediction
  - imagery
  - measuring
  - layers
  - _self_

checkpoint: null
mask: false # the image is a mask or probability raster, and no network runs
positive_values: ${data.positive_values} # the mask's class codes or colours that are PV, such as [211, 0xff0000]
mask_threshold: ${data.mask_threshold} # or the value above which a pixel is PV
data: # the same two settings, by the names that training has for them
  positive_values: null
  mask_threshold: null
calibrate: null # true: require a calibration; false: use raw probabilities; null: use a calibration if there is one

aoi: null # a vector file whose polygons limit the work
outline: straight # straight or traced
min_hole_m2: 0.5 # smaller holes in an array are filled
min_existence: null # keep only arrays with at least this existence probability
probabilities: false # also write probabilities.tif

block_size: 2560 # the rough side, in pixels, of a block that is mapped and saved at once; it does not change the result
workers: null # start a local Dask cluster of this many processes
scheduler: null # join the Dask cluster at this address
dry_run: false # only estimate the area, the tiles and the time
