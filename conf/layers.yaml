# The further inputs of vectorize, measure and estimate. In estimate, a null takes the map's own.
dsm: null # a surface model: a raster, a folder of sheets, or a list of them
dsm_unit: null # of its heights: m, dm, cm, mm or ft; null: the unit that it states, else metres
buildings: null # a vector file of footprints
building_field: null # the field that names them
weather: null # an EPW or TMY3 file
losses_percent: 14.0 # from the modules to the grid
previous: null # the folder of an earlier map
