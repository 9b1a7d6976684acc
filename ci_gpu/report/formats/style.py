"""What a terminal can show: colours, and Unicode."""

from collections.abc import Mapping
from typing import NamedTuple, TextIO

# ANSI colour codes.
BOLD = "1"
DIM = "2"
RED = "1;31"
GREEN = "32"
YELLOW = "33"
CYAN = "36"


class Style(NamedTuple):
    """What the terminal can show."""

    colour: bool = False
    unicode: bool = True

    def paint(self, text: str, colour: str | None) -> str:
        """Puts an ANSI code around the text, if the terminal shows colours."""
        return f"\x1b[{colour}m{text}\x1b[0m" if self.colour and colour else text


def style_for(stream: TextIO, environ: Mapping[str, str]) -> Style:
    """Works out from a stream and the environment whether colours and Unicode will be shown."""
    is_colour_disabled = bool(environ.get("NO_COLOR")) or environ.get("TERM") == "dumb"
    encodings = [name for name in (_locale(environ), stream.encoding) if name]
    is_utf8 = all("utf8" in name.lower().replace("-", "") for name in encodings)
    return Style(colour=stream.isatty() and not is_colour_disabled, unicode=is_utf8)


def _locale(environ: Mapping[str, str]) -> str | None:
    """The locale that the user has set for characters, if any."""
    # Under the C locale, Python itself sets LC_CTYPE=C.UTF-8. Ignore that value, because the terminal may not
    # support UTF-8.
    users_ctype = environ.get("LC_CTYPE", "").replace("C.UTF-8", "")
    names = (environ.get("LC_ALL"), users_ctype, environ.get("LANG"))
    return next(filter(None, names), None)
