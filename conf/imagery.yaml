# The settings that vectorize and tile share.
image: ??? # a raster, a folder of sheets, or a list of them

# Set these for an image that does not state them.
gsd: null # metres per pixel
origin: null # [X, Y] of its top left corner
source_crs: null
bands: null # [red, green, blue], counted from 1
value_range: null # [black, white]
