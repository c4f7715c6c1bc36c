defaults:
  - prediction
  - imagery
  - _self_

checkpoint: null
mask: false # the image is a mask or probability raster, and no network runs
calibrate: null # true insists on a record, false goes without, null uses one if there is one

aoi: null # a vector file whose polygons limit the work
outline: straight # straight or traced
min_area_m2: 1.0
min_existence: null # keep only arrays with at least this chance of being real
tilt_deg: 0.0
module:
  size_m: [1.722, 1.134]
  wp: 400.0

crs: null # of the output; null: the image's own if its areas are true, else the local UTM zone
formats: [geojson] # any of geojson, gpkg, dxf and csv
probabilities: false # also write probabilities.tif
zones: null # a vector file of polygons to total by
zone_field: null # its field that names them

block_size: 2560 # about how many pixels a side are mapped and saved at once; the result does not depend on it
workers: null # start a local Dask cluster of so many processes
scheduler: null # or join the one at this address
dry_run: false # only say how much work it is
