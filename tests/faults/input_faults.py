import csv
import io
import os
import re
from html.parser import HTMLParser

from markdown_it import MarkdownIt

from ci_gpu.command.definition import SAMPLER_GROUPS
from ci_gpu.model.records import Devices, Gap, Mark, Note, Sample
from ci_gpu.recording import inbox
from ci_gpu.settings.declarations import SETTINGS
from tests.faults.scene import FIGURES, FORMATS
from tests.support.nvidia import GIB, MIB
from tests.support.waiting import wait_for

HOSTILE = '=1+\x1b[2J\n::error::##[error]"><evil onload=x>|[a](//b)'


def malformed_settings(scene):
    free_text = (
        "dir",
        "job-name",
        "on-stall",
        "on-fault",
        "logs",
        "devices",
        "container",
        "sysroot",
        "endpoint",
        "headers",
        "token-command",
    )
    read = [setting for setting in SETTINGS if setting.group in SAMPLER_GROUPS]
    names = [setting.variable for setting in read if setting.name not in free_text]
    scene.program.env |= dict.fromkeys(names, scene.program.env["DEPLOY_KEY"])
    scene.begin_sampling()
    yield
    assert [name for name in names if name not in scene.stderr] == []
    for name in names:
        del scene.program.env[name]


def malformed_destination(variable, value, scene):
    """Whatever is not sent at once is left for `flush`."""
    good = dict(scene.program.env)
    scene.program.env[variable] = value
    scene.begin_sampling()
    scene.program.wait_for_samples(8)
    yield
    scene.program.env = good
    assert re.search(variable.removeprefix("CI_GPU_").replace("_", "."), scene.stderr, re.IGNORECASE)


def malformed_scope(variable, value, cause, scene):
    """It samples nothing rather than guess."""
    scene.program.env[variable] = value
    scene.begin()
    scene.program.wait_for_record(Note)
    yield
    assert cause in scene.stderr
    assert scene.program.records(Sample) == []


def malformed_container(scene):
    """No container is found, so no device is the job's."""
    for engine in ("docker", "podman"):
        (scene.program.bin / engine).write_text("#!/bin/sh\necho 'no such container' >&2; exit 1\n")
        (scene.program.bin / engine).chmod(0o755)
    scene.program.env["CI_GPU_CONTAINER"] = "--help; $(evil)"
    scene.begin()
    scene.wait_for_gap("starting")
    yield
    assert "was never found" in scene.stderr
    assert scene.program.records(Sample) == []


def malformed_sysroot(scene):
    scene.program.env["CI_GPU_SYSROOT"] = "/dev/null"
    scene.begin_sampling()


def wait_for_note(scene, text):
    scene.program.wait_for_record(Note, lambda note: text in note.message)


def too_many_devices(scene):
    gpus = scene.gpus + scene.nvidia.add_gpus(298, **FIGURES)
    scene.program.env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in gpus)
    scene.neighbours += [gpu.uuid for gpu in gpus[256:]]
    scene.begin_sampling()
    yield
    assert "300 devices found; only the first 256" in scene.stderr
    # So many devices may have to take turns, so one sample need not have them all.
    [listed] = scene.program.records(Devices)
    assert [device.uuid for device in listed.devices] == [gpu.uuid for gpu in gpus[:256]]


def tool_floods(scene):
    scene.use_the_tool()
    rule = scene.nvidia.noise("nvidia-smi", endless=True)
    scene.begin()
    wait_for_note(scene, "nvidia-smi printed more than 4 MiB")
    rule.release()
    scene.wait_for_recovery()


def tool_prints_a_huge_line(scene):
    scene.use_the_tool()
    tool, flag = scene.nvidia.folder / "nvidia-smi", scene.program.folder / "flag"
    real = tool.rename(tool.with_name("real-smi"))
    huge = f"[ -e {flag} ] || {{ head -c {2 * MIB} /dev/zero; exec sleep 60; }}"
    tool.write_text(f'#!/bin/sh\ncase "$*" in *-lms*) {huge};; esac\nexec {real} "$@"\n')
    tool.chmod(0o755)
    scene.begin()
    wait_for_note(scene, "a line of more than 1 MiB")
    assert len(scene.program.records(Gap)) < 300  # it has not waited out the minute that a start may take
    flag.touch()
    scene.wait_for_recovery()


def huge_message(scene):
    scene.begin_sampling()
    with (scene.program.recording / inbox.INBOX / inbox.MESSAGES).open("ab") as messages:
        messages.truncate(600 * MIB)
    scene.program.run("mark", "after")
    scene.program.wait_for_record(Mark, lambda mark: mark.name == "after")


def recording_reaches_its_limit(scene):
    earlier = scene.program.recording / "run-0001.jsonl"
    earlier.parent.mkdir()
    earlier.touch()
    os.truncate(earlier, GIB - 6000)
    scene.recorded = False
    scene.begin()
    wait_for(scene.receiver.events, "a batch")
    earlier.unlink()  # it has been counted, and would be slow to read
    wait_for(lambda: len(scene.receiver.events()) > 2 * len(scene.program.records(Sample)) + 10)
    yield
    assert scene.stderr.count("reached its limit of 1 GiB") == 1
    assert (scene.program.recording / "run-0002.jsonl").stat().st_size <= 6000


def after_the_job(change, scene):
    """Nothing has been sent when `change` gets the recording's file."""
    scene.receiver.go_down()
    scene.begin_sampling()
    scene.program.wait_for_samples(8)
    yield
    scene.receiver.come_up()
    change(scene, scene.program.recording / "run-0001.jsonl")


def cut(scene, path):
    whole, before = path.read_bytes(), scene.program.records(Sample)
    length = scene.rng.randrange(len(whole))
    path.write_bytes(whole[:length])
    scene.intact = False
    kept = sum(b'"sample"' in line for line in whole[: length + 1].split(b"\n")[:-1])
    assert scene.program.records(Sample) == before[:kept]


def damage(scene, path):
    """One byte in each of three samples' lines, and one in the record of delivery."""
    lines, before = path.read_bytes().split(b"\n"), scene.program.records(Sample)
    places = [place for place, line in enumerate(lines) if b'"sample"' in line]
    spoilt = scene.rng.sample(places, 3)
    for place in spoilt:
        lines[place] = with_a_wrong_byte(lines[place], scene.rng)
    path.write_bytes(b"\n".join(lines))
    delivery = path.with_suffix(".delivery")
    delivery.write_bytes(with_a_wrong_byte(delivery.read_bytes(), scene.rng))
    scene.intact = False
    expected = [sample for place, sample in zip(places, before, strict=True) if place not in spoilt]
    assert scene.program.records(Sample) == expected
    assert "3 damaged lines" in scene.read("report").stdout


def with_a_wrong_byte(data, rng):
    place = rng.randrange(len(data))
    return (
        data[:place] + bytes([rng.choice([b for b in b"07x\0\xff" if b != data[place]])]) + data[place + 1 :]
    )


def newer_format(scene, path):
    whole = path.read_bytes()
    path.write_bytes(whole.replace(b'"format":1', b'"format":2'))
    for command in (["flush"], *(["report", "--format", form] for form in FORMATS)):
        done = scene.read(*command, status=None)
        assert (done.returncode > 0, "format 2 is newer" in done.stderr) == (True, True), command
    assert scene.receiver.requests == []
    path.write_bytes(whole)


def huge_line(scene, path):
    whole = path.read_bytes()
    with path.open("wb") as stream:
        stream.seek(600 * MIB)
        stream.write(b"\n" + whole)
    assert "1 damaged line" in scene.read("report").stdout
    scene.read("flush")
    assert scene.receiver.events()
    path.write_bytes(whole)


def huge_file(scene, path):
    """A terabyte without a line's end, which would take many minutes to read."""
    size_bytes = path.stat().st_size
    os.truncate(path, 1024 * GIB)
    for command in (["flush"], *(["report", "--format", form] for form in ("text", "csv"))):
        done = scene.read(*command, status=None)
        assert "1 GiB" in done.stdout + done.stderr, command
    os.truncate(path, size_bytes)


class _Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.names, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.names |= {tag, *dict(attrs)}

    def handle_data(self, data):
        self.text += data


def hostile_names(scene):
    owners = ("device", "job", "phase", "test")
    device, job, phase, test = (HOSTILE + owner for owner in owners)
    scene.gpus[0].set(name=device)
    scene.program.env |= {"BUILDKITE": "true", "BUILDKITE_JOB_ID": HOSTILE, "BUILDKITE_LABEL": job}
    scene.program.env |= {"BUILDKITE_BUILD_URL": "javascript:evil()", "CI_GPU_TEST_SPANS": "1"}
    scene.begin_sampling()
    scene.program.run("mark", phase)
    inbox.send(str(scene.program.recording), "test_start", name=test)
    scene.program.wait_for_samples(3)
    inbox.send(str(scene.program.recording), "test_end", name=test, outcome=HOSTILE)
    live = [
        scene.program.run(*command, status=None)
        for command in (["devices"], ["devices", "--json"], ["doctor"])
    ]
    yield
    pages = {form: scene.read("report", "--format", form).stdout for form in FORMATS}
    for output in (scene.stderr, *pages.values(), *(done.stdout + done.stderr for done in live)):
        assert "\x1b" not in output
        assert "##[" not in output
        assert not any(line.lstrip().startswith("::") for line in output.splitlines())
    html = _Tags(pages["html"])
    assert not html.names & {"evil", "onload"}
    assert [owner for owner in owners if f"(//b){owner}" not in html.text] == []
    assert "javascript:" not in pages["html"] + pages["markdown"]
    rendered = MarkdownIt("commonmark").enable("table").render(pages["markdown"])
    assert not _Tags(rendered).names & {"evil", "onload"}
    assert 'href="//b"' not in rendered
    assert not any(cell.startswith("=") for row in csv.reader(io.StringIO(pages["csv"])) for cell in row)
