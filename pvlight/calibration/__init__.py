"""Histogram, metrics, scalers, thresholds and the record. Tensors in, numbers out."""
