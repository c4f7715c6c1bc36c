"""A random sample of a map for a person to check, and the capacity that follows from the check."""
