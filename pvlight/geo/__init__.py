"""Rasters, coordinate systems and vector files: all that touches GDAL or PROJ."""
