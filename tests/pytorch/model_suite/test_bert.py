"""Tests that share a model through `setUpClass`. As in many suites, the class keeps it to the end."""

import unittest

import models
import torch


class TestBert(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.bert = models.bert(models.shared_layer_count("class", 12))

    def test_short_sentences(self):
        assert models.infer(self.bert, 32, token_count=64).shape == (32, 64, 30522)

    def test_long_documents(self):
        assert models.infer(self.bert, 16, token_count=512).shape == (16, 512, 30522)

    @torch.no_grad()
    def test_padding(self):
        tokens = models.make_batch(self.bert, 8)["input_ids"]
        assert self.bert.eval()(tokens, attention_mask=tokens > 100).logits.shape == (8, 256, 30522)

    def test_a_head_trains_on_frozen_features(self):
        with torch.no_grad():
            features = self.bert.eval().bert(models.make_batch(self.bert, 64)["input_ids"]).last_hidden_state
        head = torch.nn.Linear(768, 9, device="cuda")
        head(features).sum().backward()
        assert head.weight.grad.shape == (9, 768)
