"""Users' text as Hydra config values that stay text."""

import re

from hydra.core.override_parser.types import Quote, QuotedString


def escaped(text: str) -> str:
    """``text`` such that OmegaConf finds no interpolation in it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def quoted(text: str) -> str:
    """``text`` as the value of a Hydra override."""
    return QuotedString(escaped(text), Quote.single).with_quotes()
