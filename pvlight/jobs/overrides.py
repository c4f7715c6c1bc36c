"""Users' text as Hydra config values that stay text."""

import re

from hydra.core.override_parser.types import Quote, QuotedString


def escaped(text: str) -> str:
    """``text`` such that OmegaConf finds no interpolation in it."""
    if text == "???":  # Its mark of a missing value has no escape, and can only have been meant as a path.
        return "./???"
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def quoted(text: str) -> str:
    """``text`` as the value of a Hydra override."""
    return QuotedString(escaped(text), Quote.single).with_quotes()
