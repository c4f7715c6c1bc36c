"""From probabilities to polygons: tracing and straightening."""
