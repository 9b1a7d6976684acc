"""How a figure of each test is declared: once, in the annotation of its field of `TestReport`."""

from typing import Literal, NamedTuple


class TestFigure(NamedTuple):
    """Declares how a test's figure is sent and shown. Its field's name is its key in the JSON."""

    unit: str  # "B", "B/s", "%" and "cores" have wordings of their own; any other follows a whole number
    attribute: str | None = None  # on the test's span, and on a phase's if that has a field of the same name
    column: str | None = None  # its title in the HTML page's table of tests
    readout: str | None = None  # its word in the HTML page's readout, which names the tests at the cursor
    # Whose use it measures. A figure of all the job's "devices" is made unknown if one of them may be a
    # neighbour's. One of the "host" has its column whenever the host was sampled.
    scope: Literal["test", "devices", "host"] = "test"
    always_has_column: bool = False  # even if no test has the figure


def declared_figures(kind: type) -> dict[str, TestFigure]:
    """The `TestFigure` in the annotation of each field that has one, by the field's name."""
    figures = {}
    for name, annotation in kind.__annotations__.items():
        for marker in getattr(annotation, "__metadata__", ()):
            if isinstance(marker, TestFigure):
                figures[name] = marker
    return figures
