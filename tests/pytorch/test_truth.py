"""The truths of the model suite, which ci-gpu's figures are held to, are themselves sound."""

import pytest

from tests.pytorch.truth import CONTEXT_BYTES
from tests.support.nvidia import GIB, MIB

DOUBLED_TEST = "test_training.py::test_gpt2_on_long_sequences"


def test_own_memory_is_the_same_alone_and_in_either_order(truth):
    alone = truth.own_bytes_alone()
    assert len(alone) == 25
    assert alone["test_vit.py::test_the_config_needs_no_gpu"] == 0
    assert 4 * GIB < max(alone.values()) < 8 * GIB
    assert truth.own_bytes() == pytest.approx(alone, abs=MIB)
    assert truth.own_bytes(*reversed(alone)) == pytest.approx(alone, abs=MIB)


def test_own_memory_has_the_tests_own_fixture_and_no_shared_one(truth):
    own_bytes = truth.own_bytes("test_gpt2.py::test_logits[2]", "test_vit.py::test_classes")
    logits_bytes = 2 * 256 * 50257 * 4  # the loss takes as much again
    assert own_bytes["test_gpt2.py::test_logits[2]"] == pytest.approx(2 * logits_bytes, rel=0.01)
    vit_bytes = 6 * 12 * 768**2 * 4
    assert vit_bytes < own_bytes["test_vit.py::test_classes"] < 2 * vit_bytes


def test_a_doubled_batch_grows_one_test(truth):
    usual = truth.own_bytes("test_training.py")
    doubled = truth.own_bytes("test_training.py", DOUBLE_BATCH=1)
    assert doubled.pop(DOUBLED_TEST) > 1.7 * usual.pop(DOUBLED_TEST)
    assert doubled == usual


@pytest.mark.parametrize(
    ("sharing", "test_id"),
    [
        ("fixture", "test_gpt2.py::test_whole_context"),
        ("class", "test_bert.py::TestBert::test_padding"),
        ("cached", "test_llama.py::test_large_batch"),
    ],
)
def test_a_shared_model_that_grows_shows_only_in_what_the_process_holds(truth, sharing, test_id):
    assert truth.own_bytes(test_id, GROW_SHARED=sharing) == truth.own_bytes(test_id)
    grown_bytes = truth.peaks(test_id, GROW_SHARED=sharing)[test_id].live_bytes
    assert grown_bytes > truth.peaks(test_id)[test_id].live_bytes + 512 * MIB


def test_a_card_must_hold_more_than_what_is_live(truth):
    test_id = "test_training.py::test_checkpointing[bert]"
    peaks = truth.peaks(test_id)[test_id]
    assert truth.passes(test_id, card_bytes=peaks.reserved_bytes + CONTEXT_BYTES)
    assert not truth.passes(test_id, card_bytes=peaks.live_bytes + CONTEXT_BYTES)
