"""Reading, writing and fingerprinting checkpoints."""
