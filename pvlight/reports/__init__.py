"""Figures and tables. They draw what they are given and compute nothing."""
