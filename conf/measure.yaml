defaults:
  - job
  - measuring
  - layers
  - _self_

polygons: ??? # a vector file of the arrays' outlines
source_crs: null # the coordinate system of a file that names none
min_area_m2: 0.0
