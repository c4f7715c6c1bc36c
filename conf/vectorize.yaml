defaults:
  - prediction
  - imagery
  - _self_

checkpoint: null
mask: false # the image is a mask or probability raster, and no network runs
calibrate: null # true: require a calibration; false: use raw probabilities; null: use a calibration if there is one

aoi: null # a vector file whose polygons limit the work
outline: straight # straight or traced
min_area_m2: 1.0
min_existence: null # keep only arrays with at least this existence probability
tilt_deg: 0.0
module:
  size_m: [1.722, 1.134]
  wp: 400.0

crs: null # the output's coordinate system; null: the image's own if its areas are true, else the local UTM zone
formats: [geojson] # any of geojson, gpkg, dxf and csv
probabilities: false # also write probabilities.tif
zones: null # a vector file of polygons to total by
zone_field: null # the field that names the zones

block_size: 2560 # the rough side, in pixels, of a block that is mapped and saved at once; it does not change the result
workers: null # start a local Dask cluster of this many processes
scheduler: null # join the Dask cluster at this address
dry_run: false # only estimate the area, the tiles and the time
