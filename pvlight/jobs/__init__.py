"""Wiring for each command. Only these modules see the config."""
