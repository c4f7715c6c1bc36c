"""Hydra configs: the one home of every job default."""
