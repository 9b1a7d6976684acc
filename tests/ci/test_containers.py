import json

import pytest

from ci_gpu.ci.containers import inspect_container, wanted_container
from ci_gpu.ci.grants import read_container
from ci_gpu.model.devices import Container
from ci_gpu.model.errors import UserError
from ci_gpu.settings.declarations import Settings
from tests.ci.podman import write_tool


def test_podman_gives_cdi_names_nodes_and_masks(program, podman):
    assert inspect_container("job", program.env) is None
    options = [
        "--name",
        "job",
        "--device",
        "nvidia.com/gpu=1",
        "--device=nvidia.com/gpu=0:1",
        "--device",
        "/dev/null",
    ]
    variables = ["--env=CUDA_VISIBLE_DEVICES=0", "--env=NVIDIA_VISIBLE_DEVICES=all", "--env=HF_TOKEN=secret"]
    created = podman(*options, *variables, command=["train", "--device", "nvidia.com/gpu=7"])
    expected = Container(
        created, "job", {"nvidia": ("1", "0:1")}, ("/dev/null",), {"CUDA_VISIBLE_DEVICES": "0"}
    )
    assert inspect_container("job", program.env) == expected


def test_podman_finds_the_container_by_its_label(program, podman):
    podman("--label", "com.buildkite.job-id=neighbour", "--privileged")
    assert inspect_container("label=com.buildkite.job-id=mine", program.env) is None
    created = podman("--label", "com.buildkite.job-id=mine")
    found = inspect_container("label=com.buildkite.job-id=mine", program.env)
    assert (found.id, found.requests, found.device_nodes) == (created, {}, ())
    assert inspect_container("label=com.buildkite.job-id=neighbour", program.env).device_nodes == ("all",)


def test_a_rootless_podman_shows_nodes_only_in_its_command_line(tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/pci-0000:03:00.0-render").symlink_to("renderD129")
    devices = ["/dev/kfd:rwm", "/dev/renderD128:/dev/inside:rw", "/dev/pci-0000:03:00.0-render"]
    config = {"CreateCommand": ["podman", "run", *(f"--device={device}" for device in devices), "image"]}
    inspected = {"Id": "1", "Name": "job", "Config": config, "HostConfig": {"Devices": []}}
    nodes = read_container(inspected, str(tmp_path)).device_nodes
    assert nodes == ("/dev/kfd", "/dev/renderD128", "/dev/renderD129")


def docker(sysroot="/", variable="all", **host_config):
    """In the shape that the Docker Engine API documents."""
    config = {"Env": [f"NVIDIA_VISIBLE_DEVICES={variable}"]}
    inspected = {
        "Id": "1",
        "Name": "/job",
        "Config": config,
        "HostConfig": {"Runtime": "runc", **host_config},
    }
    return read_container(inspected, sysroot)


@pytest.mark.parametrize(
    ("options", "requests"),
    [
        ({}, {}),
        ({"Runtime": "nvidia"}, {"nvidia": ("all",)}),
        ({"Runtime": "nvidia", "variable": "2, GPU-a"}, {"nvidia": ("2", "GPU-a")}),
        ({"Runtime": "nvidia", "variable": "nvidia.com/gpu=3"}, {"nvidia": ("3",)}),
        ({"Runtime": "nvidia", "variable": "void"}, {}),
        ({"DeviceRequests": [{"Driver": "", "Count": -1, "DeviceIDs": None}]}, {"nvidia": ("all",)}),
        ({"DeviceRequests": [{"Driver": "nvidia", "Count": 2}]}, {"nvidia": ("0", "1")}),
        ({"Runtime": "nvidia", "DeviceRequests": [{"Count": 0, "DeviceIDs": ["3"]}]}, {"nvidia": ("3",)}),
        (
            {
                "DeviceRequests": [
                    {"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=gpu1", "habana.ai/gaudi=all"]}
                ]
            },
            {"nvidia": ("1",), "gaudi": ("all",)},
        ),
    ],
)
def test_what_docker_grants(options, requests):
    assert docker(**options) == Container("1", "job", requests, (), {})


@pytest.mark.parametrize(("value", "names"), [("0,2", ("0", "2")), ("ALL", ("all",))])
def test_neurons_hook_grants_devices_and_its_mask_counts_cores(value, names):
    config = {"Env": [f"AWS_NEURON_VISIBLE_DEVICES={value}", "NEURON_RT_VISIBLE_CORES=0-1"]}
    inspected = {"Id": "1", "Name": "/job", "Config": config, "HostConfig": {"Runtime": "oci-neuron"}}
    container = read_container(inspected, "/")
    assert (container.requests, container.masks) == ({"neuron": names}, {"NEURON_RT_VISIBLE_CORES": "0-1"})


def test_a_folder_grants_its_nodes_and_a_link_its_target(tmp_path):
    dri = tmp_path / "dev/dri"
    (dri / "by-path").mkdir(parents=True)
    (dri / "renderD128").touch()
    (dri / "renderD129").touch()
    (dri / "by-path/second").symlink_to("../renderD129")

    def nodes(*paths):
        return docker(str(tmp_path), Devices=[{"PathOnHost": path} for path in paths]).device_nodes

    assert {"/dev/dri/renderD128", "/dev/dri/renderD129"} <= set(nodes("/dev/dri/"))
    assert nodes("/dev/kfd", "/dev/dri/by-path/second") == ("/dev/kfd", "/dev/dri/renderD129")


@pytest.mark.parametrize(("state", "is_found"), [("running", True), ("exited", False)])
def test_a_container_that_has_ended_is_passed_over(program, state, is_found):
    inspected = [{"Id": "1", "Name": "/job", "State": {"Status": state}}]
    write_tool(program, "docker", f"echo '{json.dumps(inspected)}'")
    assert bool(inspect_container("job", {"PATH": str(program.bin)})) == is_found


@pytest.mark.parametrize(
    ("script", "deadline_s", "message"),
    [
        (None, 60, "neither docker nor podman"),
        ("echo permission denied >&2; exit 1", 60, "docker failed: permission denied"),
        ("echo '[{}]'", 60, "did not describe a container"),
        ("exec /bin/sleep 60", 0.1, "did not answer in 0.1 s"),
    ],
)
def test_a_failure_is_named(program, script, deadline_s, message):
    if script:
        write_tool(program, "docker", script)
    with pytest.raises(UserError, match=message):
        inspect_container("job", {"PATH": str(program.bin)}, deadline_s=deadline_s)


@pytest.mark.parametrize(
    ("plugins", "wanted"),
    [
        (
            [{"github.com/buildkite-plugins/docker-buildkite-plugin#v5.13.0": {}}],
            "label=com.buildkite.job-id=j",
        ),
        (["ci-gpu#v1", {"docker-compose#v5": {"run": "app"}}], "label=com.buildkite.job_id=j"),
        ([{"docker-compose#v5": {"build": "app"}}], None),
        ([{"github.com/buildkite-plugins/docker-login-buildkite-plugin#v3": {}}], None),
        (7, None),
    ],
)
def test_buildkites_docker_plugins_name_the_container(program, plugins, wanted):
    write_tool(program, "docker", "exit 1")
    job = {"BUILDKITE_JOB_ID": "j", "BUILDKITE_AGENT_PID": "1", "BUILDKITE_PLUGINS": json.dumps(plugins)}
    assert wanted_container(Settings(), job | {"PATH": str(program.bin)}) == wanted
    assert wanted_container(Settings(), job | {"PATH": str(program.cwd)}) is None  # inside that container
    assert wanted_container(Settings(container="named"), job) == "named"


def test_intels_mask_keeps_the_variable_that_says_what_it_counts(program, podman):
    podman("--name", "job", "--env=ZE_AFFINITY_MASK=1", "--env=ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE")
    masks = inspect_container("job", program.env).masks
    assert masks == {"ZE_AFFINITY_MASK": "1", "ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE"}
