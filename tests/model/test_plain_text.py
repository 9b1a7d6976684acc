import pytest

from ci_gpu.model.plain_text import plain


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("a\n::error::x", "a ::error::x"),
        (" ::error::", " : :error::"),
        ("a##[x]", "a## [x]"),
        ("\x1b[2J", "?[2J"),
    ],
)
def test_a_name_cannot_act_on_a_log(name, shown):
    assert plain(name) == shown
