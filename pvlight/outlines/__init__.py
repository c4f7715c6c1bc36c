"""Probabilities to outlines to module metrics."""
