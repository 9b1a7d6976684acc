"""What an hour of a device costs."""

import re
from typing import NamedTuple

from ci_gpu.model.errors import UserError
from ci_gpu.model.units import NS_PER_S, parse_number

_SLICE = r"\b(?:(\d)c\.)?(\d)g\.\d+gb"
_PARTS_OF_A_CARD = {"A30": 4, "RTX PRO 6000": 4, "RTX PRO 5000": 2}  # any other that can be split has 7


class Prices(NamedTuple):
    """For each model, and for any other device."""

    by_model: tuple[tuple[str, float], ...] = ()
    other: float | None = None

    def per_hour(self, name: str, *, is_part: bool = False) -> float | None:
        """A part of a card costs its share of its model's price, unless it has a price of its own."""
        named = [(model, price) for model, price in self.by_model if _has_words(name, model)]
        if not named:
            return self.other
        model, price = max(named, key=lambda pair: (bool(re.search(_SLICE, pair[0].lower())), len(pair[0])))
        found = re.search(_SLICE, name.lower())
        if not found or re.search(_SLICE, model.lower()):
            return None if is_part and not found else price
        parts = next((parts for card, parts in _PARTS_OF_A_CARD.items() if _has_words(name, card)), 7)
        return price * int(found[1] or found[2]) / parts

    def cost(self, name: str, time_ns: int, *, is_part: bool = False) -> float | None:
        price = self.per_hour(name, is_part=is_part)
        return None if price is None else price * time_ns / NS_PER_S / 3600


def parse_prices(text: str) -> Prices:
    by_model = {}
    other = None
    for entry in filter(str.strip, re.split(r"[,;\n]", text) if "=" in text else [text]):
        model, _, price = entry.rpartition("=")
        try:
            number = parse_number(price.strip().lstrip("$€£"))
        except UserError:
            raise UserError(
                "expected a price such as 2.5, or one for each model, as in H100=4.10,L4=0.70"
            ) from None
        if model.strip():
            by_model[model.strip()] = number
        else:
            other = number
    return Prices(tuple(by_model.items()), other)


def _has_words(name: str, model: str) -> bool:
    """As whole words, so that L4 is no L40S."""
    words = set(re.findall(r"[a-z0-9.]+", name.lower()))
    return set(re.findall(r"[a-z0-9.]+", model.lower()) or [""]) <= words
