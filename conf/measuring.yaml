# What vectorize and measure share: how outlines become modules and kWp, and how they are written.
min_area_m2: 1.0
tilt_deg: 0.0
module:
  size_m: [1.722, 1.134]
  wp: 400.0

crs: null # of the output; null: the input's own if its areas are true, else the local UTM zone
formats: [geojson] # any of geojson, gpkg, dxf and csv
zones: null # a vector file of polygons to total by
zone_field: null # the field that names them
