"""Tests that share a model through a module's fixture, which frees it after the last of them."""

import models
import pytest
import torch


@pytest.fixture(scope="module")
def gpt2():
    return models.gpt2(models.shared_layer_count("fixture", 12))


@pytest.mark.parametrize("batch_size", [2, 16])
def test_logits(gpt2, batch_size):
    assert models.infer(gpt2, batch_size).shape == (batch_size, 256, 50257)


def test_whole_context(gpt2):
    assert models.infer(gpt2, 2, token_count=1024).shape == (2, 1024, 50257)


@torch.no_grad()
def test_greedy_decoding(gpt2):
    tokens = models.make_batch(gpt2, 8)["input_ids"]
    for _ in range(4):
        next_tokens = gpt2.eval()(tokens).logits[:, -1:].argmax(-1)
        tokens = torch.cat([tokens, next_tokens], dim=1)
    assert tokens.shape == (8, 260)
