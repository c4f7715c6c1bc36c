"""Each command: from its Hydra config to one library call, and printing the result."""
