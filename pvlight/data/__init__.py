"""Labelled tiles: finding, reading and synthesizing them."""
