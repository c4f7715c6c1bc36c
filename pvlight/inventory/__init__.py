"""From outlines to a PVMap: measured arrays, zones, totals and their files."""
