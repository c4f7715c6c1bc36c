"""A pass over labelled data, and the figures that come from it."""
