"""Tests that run on the stand-in runtime with two GPUs. `test_stand_in.py` starts them.

The sizes that they expect follow from the shapes of the tensors.
"""

import gc

import pytest
import torch
from torch import nn

from tests.pytorch.model_suite import models
from tests.support.nvidia import MIB, Nvidia


@pytest.fixture(autouse=True)
def _nothing_left_by_other_tests():
    gc.collect()
    torch.cuda.empty_cache()


def live_bytes(device=0):
    return torch.cuda.memory_stats(device).get("requested_bytes.all.current", 0)


def booked_bytes(device):
    """What the driver says that this process holds there, but for its context."""
    nvidia = Nvidia.attach()
    return sum(holder.bytes for holder in nvidia.gpus[device].holders) - nvidia.state.context_bytes


def saved_for_backward_bytes(model, autocast=False):
    batch = models.make_batch(model.train(), 32)
    before_bytes = live_bytes()
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        loss = model(**batch).loss
    saved_bytes = live_bytes() - before_bytes
    loss.backward()
    return saved_bytes


def random(*shape):
    return torch.randn(*shape, device="cuda")


@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.parametrize("architecture", models.ARCHITECTURES)
def test_training_leaves_the_weights_and_two_moments_on_its_device(architecture, device):
    make_model = models.ARCHITECTURES[architecture]
    models.train(make_model(1, f"cuda:{device}"), 1)  # cuBLAS takes its workspaces
    gc.collect()
    before_bytes = live_bytes(device)
    elsewhere_bytes = torch.cuda.memory_reserved(1 - device)
    model = make_model(2, f"cuda:{device}")
    optimizer = models.train(model, 2)
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    assert models.has_stepped(optimizer)
    assert live_bytes(device) - before_bytes == pytest.approx(3 * weight_bytes, abs=MIB)
    assert booked_bytes(device) == torch.cuda.memory_reserved(device)
    assert torch.cuda.memory_reserved(1 - device) == elsewhere_bytes


@pytest.mark.parametrize("architecture", models.ARCHITECTURES)
def test_autocast_and_checkpointing_save_less_for_the_backward_pass(architecture):
    model = models.ARCHITECTURES[architecture](12)
    plain_bytes = saved_for_backward_bytes(model)
    assert saved_for_backward_bytes(model, autocast=True) < 0.9 * plain_bytes
    model.activation_checkpointing_enable()
    assert saved_for_backward_bytes(model) < 0.3 * plain_bytes


def test_each_activation_is_kept_until_the_backward_pass():
    network = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)).cuda()
    inputs = random(512, 1024)
    network(inputs).square().sum().backward()
    before_bytes = live_bytes()
    outputs = network(inputs)
    assert live_bytes() - before_bytes == 512 * (4096 + 4096 + 1024) * 4
    outputs.square().sum().backward()
    assert live_bytes() - before_bytes == outputs.nbytes


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2)), (4, 3, 32, 32)),
        (nn.LSTM(8, 8), (4, 3, 8)),
        (nn.TransformerEncoderLayer(64, 4), (16, 2, 64)),
    ],
    ids=["convolution", "recurrent", "attention"],
)
def test_layers_that_would_use_cudnn_train(layer, shape):
    optimizer = torch.optim.Adam(layer.cuda().parameters(), fused=True)
    layer(random(*shape))[0].square().sum().backward()
    optimizer.step()
    assert models.has_stepped(optimizer)


def test_values_read_back_are_zero_also_from_a_kernel_that_is_compiled_at_run_time():
    assert random(3).erfinv().to("cuda:1").tolist() == [0, 0, 0]


def test_pinned_memory_keeps_its_values():
    pinned = torch.arange(3).pin_memory()
    assert pinned.is_pinned()
    assert pinned.tolist() == [0, 1, 2]
    assert not torch.arange(3).is_pinned()


def test_a_graph_keeps_its_temporaries_reserved_until_it_dies():
    inputs = random(64 * MIB)
    before_bytes = booked_bytes(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        inputs.square().sum()
    graph.replay()
    torch.cuda.empty_cache()
    assert booked_bytes(0) - before_bytes == pytest.approx(inputs.nbytes, abs=8 * MIB)
    del graph
    torch.cuda.empty_cache()
    assert booked_bytes(0) - before_bytes < 8 * MIB


def test_a_stream_that_joins_a_capture_allocates_from_the_graphs_pool():
    side_stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            size_bytes = random(16 * MIB).nbytes
        torch.cuda.current_stream().wait_stream(side_stream)
    segments = [each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] == graph.pool()]
    assert size_bytes in [segment["total_size"] for segment in segments]


def test_expandable_segments_are_booked_a_page_at_a_time():
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    before_bytes = booked_bytes(1)
    with torch.cuda.stream(torch.cuda.Stream(1)):  # which has no cache
        tensor = torch.empty(190 * MIB, dtype=torch.uint8, device="cuda:1")
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    assert booked_bytes(1) - before_bytes == 200 * MIB
    del tensor
    torch.cuda.empty_cache()
    assert booked_bytes(1) == before_bytes
