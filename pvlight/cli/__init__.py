"""The command line: words to one library call, and printing."""

from pvlight.cli.flags import main

__all__ = ["main"]
