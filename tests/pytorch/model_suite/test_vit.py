"""Tests whose fixture makes a model for each, so that it is part of the test's own memory."""

import models
import pytest


@pytest.fixture
def vit():
    return models.vit(6)


def test_classes(vit):
    assert models.infer(vit, 16).shape == (16, 1000)


def test_fine_tuning(vit):
    assert models.has_stepped(models.train(vit, 64))


def test_the_config_needs_no_gpu():
    assert models.vit(1, device="meta").config.image_size == 224
