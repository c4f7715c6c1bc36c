"""Existence probabilities of arrays, and the totals that a calibration expects."""
