"""Labelled tiles: finding, reading, augmenting and synthesizing them."""
