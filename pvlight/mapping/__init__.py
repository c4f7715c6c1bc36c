"""From a raster to measured arrays."""
