"""From imagery to a PVMap or to labelled tiles, block by block."""
