"""Which devices are the job's."""

import pytest

from ci_gpu.devices.common.scope import narrow
from ci_gpu.devices.nvidia import select
from ci_gpu.model.devices import Container

MASK = "CUDA_VISIBLE_DEVICES"


def uuids(*gpus):
    return [gpu.uuid for gpu in gpus]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ("2,0", [2, 0]),
        (" 1 , 2", [1, 2]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("0,2,-1,1", [0, 2]),
        ("1,7,0", [1]),
        ("1,", [1]),
        ("1abc", [1]),
        ("1,1", []),
        ("9" * 5000, []),
        ("{2},{0}", [2, 0]),
        ("{1:.10}", [1]),
        ("GPU-", []),
        ("{0},GPU-nothing,{1}", [0]),
        ("{0},1", [0]),
        ("1,{0}", [1]),
        ("{0},{0:.12}", []),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_mask_is_read_as_cuda_reads_it(nvidia, open_source, mask, expected):
    gpus = nvidia.add_gpus(3)
    opened = open_source(CUDA_VISIBLE_DEVICES=mask.format(*uuids(*gpus)))
    assert [(d.index, d.uuid) for d in opened.devices] == [(index, gpus[index].uuid) for index in expected]
    assert (opened.narrowed_by, nvidia.calls("cu*")) == (MASK, 0)


@pytest.mark.parametrize(
    ("request_", "narrowed_by"),
    [
        (None, None),
        ("all", None),
        ("nvidia.com/gpu=all", None),
        ("5", None),  # two are in sight, so the runtime did not honour it
        ("5,6", "container"),
        ("void", "container"),
        ("/var/run/nvidia-container-devices", "container"),
    ],
)
def test_the_runtimes_variable_hides_no_gpu(nvidia, open_source, request_, narrowed_by):
    gpus = nvidia.add_gpus(2)
    opened = open_source(NVIDIA_VISIBLE_DEVICES=request_)
    assert (opened.uuids, opened.narrowed_by) == (uuids(*gpus), narrowed_by)


def test_gpus_that_the_cgroup_denies_are_not_counted(nvidia, open_source):
    gpus = nvidia.add_gpus(3)
    nvidia.deny(gpu=gpus[0])
    unmasked = open_source()
    assert (unmasked.uuids, unmasked.narrowed_by) == (uuids(*gpus[1:]), "container")
    assert open_source(CUDA_VISIBLE_DEVICES="1").uuids == uuids(gpus[2])


def test_on_mixed_cards_numbers_follow_cudas_order(nvidia, open_source, warnings):
    slow, fast = nvidia.add_gpu(name="Tesla T4"), nvidia.add_gpu(speed=1)
    assert open_source(CUDA_VISIBLE_DEVICES="0", CUDA_DEVICE_ORDER="PCI_BUS_ID").uuids == uuids(slow)
    assert nvidia.calls("cuInit") == 0
    assert open_source(CUDA_VISIBLE_DEVICES="0").uuids == uuids(fast)
    nvidia.fail("cuInit")
    assert open_source(CUDA_VISIBLE_DEVICES="0,1").uuids == uuids(slow, fast)
    assert open_source(CUDA_VISIBLE_DEVICES="0").uuids == []
    assert "name them by UUID" in warnings[-1]


@pytest.mark.parametrize("failure", ["lost", "set aside"])
def test_a_gpu_that_cannot_be_opened_shifts_no_number_onto_a_neighbour(nvidia, open_source, failure):
    gpus = nvidia.add_gpus(4)
    options = {"set_aside": frozenset({"#1"})} if failure == "set aside" else {}
    if failure == "lost":
        gpus[1].lose()

    def chosen(mask):
        return open_source(CUDA_VISIBLE_DEVICES=mask, **options).uuids

    assert chosen("2") == uuids(gpus[2])
    assert chosen(f"{gpus[1].uuid},{gpus[3].uuid}") == uuids(gpus[3])
    gpus[1].set(cuda_visible=0)
    assert chosen("2") == uuids(gpus[3])  # CUDA skips it, so that is where the job runs
    nvidia.fail("cuInit")
    assert chosen("2,0") == uuids(gpus[0])
    assert chosen("1") == (["nvidia-unidentified-1"] if failure == "lost" else [])


@pytest.fixture
def named(nvidia):
    """A split card with slices a, b and c, of which a container was given b and c; and a whole GPU."""
    card = nvidia.add_gpu()
    parts = {name: card.add_slice(cuda_visible=name != "a") for name in "abc"}
    return {name: gpu.uuid for name, gpu in (parts | {"P": card, "W": nvidia.add_gpu()}).items()}


@pytest.mark.parametrize(
    ("mask", "request_", "expected", "asks_cuda"),
    [
        ("{b}", "{c}", "b", False),
        ("{W},{c}", None, "Wc", False),
        ("MIG-{P}/2/0", None, "b", False),
        ("{b:.12}", None, "b", False),
        (None, "{b}", "b", False),
        (None, "{c},{W}", "cW", False),
        ("1,0", "{b},{c}", "cb", False),
        ("", "{b}", "", False),
        ("-1", "{b}", "", False),
        ("1", "{b}", "", False),
        ("MIG-gone", None, "P", False),
        (None, "void", "bcW", True),
        (None, "all", "bcW", True),
        (None, "3:1", "bcW", True),
        ("1", None, "c", True),
        ("2", "void", "W", True),
    ],
)
def test_which_slices_are_the_jobs(nvidia, open_either, named, mask, request_, expected, asks_cuda):
    mask, request_ = (text and text.format(**named) for text in (mask, request_))
    opened = open_either(CUDA_VISIBLE_DEVICES=mask, NVIDIA_VISIBLE_DEVICES=request_)
    if opened.found[0].source == "nvidia-smi" and "/" in (mask or ""):
        expected = "P"  # the tool does not list the ids that this older name is made of
    assert opened.uuids == [named[name] for name in expected]
    assert all(d.index == position for position, d in enumerate(opened.devices) if d.parent_uuid)
    assert nvidia.calls("cuInit") == asks_cuda


@pytest.mark.parametrize("failure", ["fail", "crash", "hang", "no library"])
def test_when_cuda_does_not_say_the_parent_stands_in(
    nvidia, open_source, named, warnings, monkeypatch, failure
):
    if failure == "no library":
        (nvidia.folder / "libcuda.so.1").write_text("not a library")
    else:
        getattr(nvidia, failure)("cuInit")
    if failure == "hang":
        monkeypatch.setattr("ci_gpu.settings.timeouts.CUDA_LOOKUP_S", 0.3)
    opened = open_source()
    assert opened.uuids == [named["P"], named["W"]]
    assert [reading.status for reading in opened.read()] == ["unsupported_mig", None]
    assert "cannot ask CUDA" in warnings[0]


def test_noise_from_cuda_does_not_hide_its_answer(nvidia, open_source, named):
    nvidia.noise("cu*")
    assert open_source(CUDA_VISIBLE_DEVICES="0").uuids == [named["b"]]


def test_ignoring_masks_gives_every_slice_and_whole_gpu(nvidia, open_source, named):
    opened = open_source(CUDA_VISIBLE_DEVICES="", ignore_masks=True)
    assert (opened.uuids, opened.narrowed_by) == ([named[name] for name in "abcW"], None)
    assert nvidia.calls("cu*") == 0


@pytest.mark.parametrize(
    ("requests", "nodes", "mask", "expected"),
    [
        (("0:1", "0:2"), (), None, "bc"),
        (("0:1", "0:2"), (), "1", "c"),
        (("1",), (), "0", "W"),
        ((), ("/dev/nvidia1",), None, "W"),
        (("1",), (), "{a}", ""),
        (("0",), (), "2", "c"),
    ],
)
def test_from_the_host_a_mask_counts_within_the_containers_devices(
    nvidia, open_source, named, requests, nodes, mask, expected
):
    masks = {} if mask is None else {MASK: mask.format(**named)}
    container = Container("id", "job", {"nvidia": requests}, nodes, masks)
    opened = open_source(container=container, CUDA_VISIBLE_DEVICES="", NVIDIA_VISIBLE_DEVICES=named["a"])
    selection = narrow(opened.found, opened.source.host, (), select)
    assert [device.uuid for device in selection.devices] == [named[name] for name in expected]
    assert nvidia.calls("cu*") == 0
