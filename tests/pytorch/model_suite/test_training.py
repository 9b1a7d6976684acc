"""Tests that train a model of their own."""

import os

import models
import pytest


@pytest.mark.parametrize("architecture", models.ARCHITECTURES)
def test_steps(architecture):
    model = models.ARCHITECTURES[architecture]()
    assert models.has_stepped(models.train(model, 8))


@pytest.mark.parametrize("architecture", ["bert", "vit"])
def test_checkpointing(architecture):
    model = models.ARCHITECTURES[architecture]()
    model.activation_checkpointing_enable()
    assert models.has_stepped(models.train(model, 32))


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_autocast(architecture):
    model = models.ARCHITECTURES[architecture](2)
    assert models.has_stepped(models.train(model, 4, autocast=True))


def test_gpt2_on_long_sequences():
    batch_size = 8 if os.environ.get("DOUBLE_BATCH") else 4
    assert models.has_stepped(models.train(models.gpt2(), batch_size, token_count=1024))


def test_bert_on_a_small_batch():
    assert models.has_stepped(models.train(models.bert(2), 1))
