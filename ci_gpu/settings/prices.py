"""Works out what a device's time costs, from the prices that the user gave with `--price-per-hour`."""

import re
from typing import NamedTuple

from ci_gpu.model.errors import UserError
from ci_gpu.model.units import NS_PER_S, parse_number

# A MIG profile such as "3g.40gb" has 3 of its card's compute units, and "1c.3g.40gb" has 1 of those 3.
_MIG_PROFILE = r"\b(?:(?P<instance_units>\d)c\.)?(?P<slice_units>\d)g\.\d+gb"
_COMPUTE_UNITS_BY_CARD = {"A30": 4, "RTX PRO 6000": 4, "RTX PRO 5000": 2}
_USUAL_COMPUTE_UNITS = 7
_SECONDS_PER_HOUR = 3600


class Prices(NamedTuple):
    """The price of one hour of one device, by the device's model."""

    by_model: tuple[tuple[str, float], ...] = ()
    other: float | None = None  # the price of a device that matches no entry of `by_model`

    def per_hour(self, name: str, *, is_part: bool = False) -> float | None:
        """Returns the hourly price of the device with this name, or None if it is unknown.

        A MIG slice costs its share of its card's price, unless its profile has a price of its own.
        `is_part` says that the device is only a part of a card.
        """
        prices = {model: price for model, price in self.by_model if _has_words(name, model)}
        if not prices:
            return self.other
        model = max(prices, key=_specificity)
        slice_units = _mig_compute_units(name)
        if slice_units is None:
            # The size of a partition is unknown without a MIG profile, so its price is unknown too.
            return None if is_part else prices[model]
        if _has_mig_profile(model):
            return prices[model]
        return prices[model] * slice_units / _card_compute_units(name)

    def cost(self, name: str, time_ns: int, *, is_part: bool = False) -> float | None:
        """Returns what this much time on the named device costs, or None if its price is unknown."""
        price = self.per_hour(name, is_part=is_part)
        if price is None:
            return None
        return price * time_ns / NS_PER_S / _SECONDS_PER_HOUR


def parse_prices(text: str) -> Prices:
    """Parses one price, such as "2.50", or a list such as "H100=4.10,L4=0.70". Raises UserError."""
    # Split only text that names models. Otherwise "2,50" would be read as the two prices 2 and 50.
    entries = re.split(r"[,;\n]", text) if "=" in text else [text]
    by_model = {}
    other = None
    for entry in entries:
        if not entry.strip():
            continue
        model, _, price = entry.rpartition("=")
        if model.strip():
            by_model[model.strip()] = _parse_price(price)
        else:
            other = _parse_price(price)
    return Prices(tuple(by_model.items()), other)


def _parse_price(text: str) -> float:
    try:
        return parse_number(text.strip().lstrip("$€£"))
    except UserError:
        message = "expected a price such as 2.5, or one for each model, as in H100=4.10,L4=0.70"
        raise UserError(message) from None


def _specificity(model: str) -> tuple[bool, int]:
    """Ranks the models that match a device: a MIG profile beats a card, and then the longer name wins."""
    return _has_mig_profile(model), len(model)


def _has_mig_profile(name: str) -> bool:
    return _mig_compute_units(name) is not None


def _mig_compute_units(name: str) -> int | None:
    """Returns the compute units of the MIG profile in a name, or None if the name has no profile."""
    profile = re.search(_MIG_PROFILE, name.lower())
    if profile is None:
        return None
    if profile["instance_units"]:
        return int(profile["instance_units"])
    return int(profile["slice_units"])


def _card_compute_units(name: str) -> int:
    for card, units in _COMPUTE_UNITS_BY_CARD.items():
        if _has_words(name, card):
            return units
    return _USUAL_COMPUTE_UNITS


def _has_words(name: str, model: str) -> bool:
    """Whether a device's name has every word of a model. Only whole words count, so L4 is not L40S."""
    model_words = _words(model)
    if not model_words:
        return False
    return model_words <= _words(name)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9.]+", text.lower()))
