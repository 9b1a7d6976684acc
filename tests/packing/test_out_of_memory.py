"""A refusal counts for packing whatever the test's handler goes on to do."""

import pytest

from ci_gpu.inprocess.failures import recognize
from ci_gpu.packing.out_of_memory import kind_of_error


def fall_back():
    raise ValueError("no kernel for the CPU")


def error_from(handler):
    try:
        try:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        except RuntimeError:
            handler()
    except BaseException as error:
        return error


@pytest.mark.parametrize(
    ("handler", "is_the_cause"), [(pytest.skip, True), (pytest.fail, True), (fall_back, False)]
)
def test_a_caught_refusal_is_always_one_for_packing_but_not_for_the_verdict(handler, is_the_cause):
    error = error_from(handler)
    assert kind_of_error(error, "") == "out_of_memory"
    assert (recognize(error) is not None) == is_the_cause
