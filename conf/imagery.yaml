# What vectorize and tile share.
image: ??? # a raster, a folder of sheets, or a list of them

# What an image may leave open
gsd: null # metres per pixel
origin: null # [X, Y] of its top left corner
source_crs: null
bands: null # [red, green, blue], from 1
value_range: null # [black, white]
