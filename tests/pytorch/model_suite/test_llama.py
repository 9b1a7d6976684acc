"""Tests that share a model through `lru_cache`: whichever runs first makes it, and it is never freed."""

import functools

import models
import pytest
import torch


@functools.lru_cache
def cached_llama():
    return models.llama(models.shared_layer_count("cached", 6))


@pytest.mark.parametrize("token_count", [256, 2048])
def test_prefill(token_count):
    assert models.infer(cached_llama(), 4, token_count).shape == (4, token_count, 32000)


def test_large_batch():
    assert models.infer(cached_llama(), 24).shape == (24, 256, 32000)


@torch.no_grad()
def test_decoding_with_a_cache_in_half_precision():
    llama = models.llama().bfloat16().eval()
    output = llama(models.make_batch(llama, 8)["input_ids"], use_cache=True)
    for _ in range(4):
        next_tokens = output.logits[:, -1:].argmax(-1)
        output = llama(next_tokens, cache=output.past_key_values, use_cache=True)
    assert output.past_key_values.get_seq_length() == 260
