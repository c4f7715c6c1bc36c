defaults:
  - job
  - layers
  - _self_

map: ??? # the folder of the map that the review was drawn from
review: ??? # review.gpkg, or its folder
losses_percent: null
formats: [geojson] # any of geojson, gpkg, dxf and csv
