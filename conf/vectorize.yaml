defaults:
  - prediction
  - _self_

image: ???
calibrate: null # true insists on a record, false goes without, null uses one if there is one
gsd: null # metres per pixel of an image that does not state it
origin: null # "X,Y" of the top left corner of an image that has no position
source_crs: null # the image's coordinate system, if it names none
crs: null # of the output; null: the image's own if its areas are true, else the local UTM zone
min_area_m2: 1.0
tilt_deg: 0.0
module:
  length_m: 1.722
  width_m: 1.134
  wp: 400.0
