"""The commands of docs/tutorial.md do what the page says, on PyTorch's real allocator."""

import re
import subprocess

from tests.support.program import ROOT

TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text()
[TEST_FILE] = re.findall(r"(?s)```python\n(.*?)```", TUTORIAL)
# Each command, and the output that the page shows right below it, if any.
STEPS = re.findall(r"```sh\n([^`]*)```\n(?:\n```text\n([^`]*)```)?", TUTORIAL)


def without_layout(text):
    return " ".join(text.split())


def promised_status(command):
    comment = re.search(r"# exits with (\d+)", command)
    return int(comment[1]) if comment else 0


def test_each_command_gives_the_status_and_the_output_that_the_page_shows(program, stand_in):
    stand_in.add_gpu()
    del program.env["CI_GPU_DIR"]
    (program.cwd / "test_model.py").write_text(TEST_FILE)
    assert len(STEPS) == TUTORIAL.count("```sh") == 5
    assert sum(bool(shown) for _, shown in STEPS) == TUTORIAL.count("```text")

    for command, shown in STEPS:
        done = subprocess.run(
            ["sh", "-ec", command], env=program.env, cwd=program.cwd, capture_output=True, text=True
        )
        assert done.returncode == promised_status(command), done.stdout + done.stderr
        assert without_layout(shown) in without_layout(done.stderr)
