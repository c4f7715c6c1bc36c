"""Metrics, counts, scalers, thresholds and the record, for any classifier.

Counting and fitting use torch. The record, the scores and the thresholds need only NumPy.
"""
