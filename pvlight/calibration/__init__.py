"""Metrics, counts, scalers, thresholds and the record, for any classifier.

Counting and fitting use torch. The record, its scalings and the scores need only NumPy.
"""
