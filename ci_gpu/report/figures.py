"""Per-test figures, each declared once in the annotation of its `TestReport` field."""

from typing import Literal, NamedTuple


class TestFigure(NamedTuple):
    """Declares how a test's figure is exported and displayed. The field's name is the figure's JSON key."""

    # "B", "B/s", "%" and "cores" have their own formats. Any other unit is shown after a whole number.
    unit: str
    # The attribute's name on test spans, and on phase spans if PhaseReport has a field of the same name.
    attribute: str | None = None
    column: str | None = None  # the column's title in the HTML page's table of tests
    readout: str | None = None  # the label in the HTML page's readout of the tests under the cursor
    # Whose usage the figure measures. A "devices" figure covers all of the job's devices, and becomes unknown
    # if any of them may be a neighbour's. A "host" figure gets its column whenever the host was sampled.
    scope: Literal["test", "devices", "host"] = "test"
    always_has_column: bool = False  # show the column even if no test has this figure


def declared_figures(kind: type) -> dict[str, TestFigure]:
    """Returns the `TestFigure` of each field that is annotated with one, by field name."""
    figures = {}
    for name, annotation in kind.__annotations__.items():
        for marker in getattr(annotation, "__metadata__", ()):
            if isinstance(marker, TestFigure):
                figures[name] = marker
    return figures
