"""What users rely on: the files that releases have written, and the names that the user docs show."""

import re
from pathlib import Path

from tests.support.program import ROOT

SAMPLES = Path(__file__).parent / "samples"
SAMPLE = SAMPLES / "0.1.0"
_FOR_DEVELOPERS = ("architecture.md", "evidence.md")


def user_docs():
    """The text of the README, of every page for users, and of the example files, each as a block of code."""
    pages = [page for page in (ROOT / "docs").glob("*.md") if page.name not in _FOR_DEVELOPERS]
    texts = [page.read_text() for page in [ROOT / "README.md", *pages]]
    for pattern in ("integrations/*/*.yml", "integrations/*/*.sh"):
        for example in ROOT.glob(pattern):
            code = re.sub(r"(?m)^ *#.*\n", "", example.read_text())
            texts.append(f"```sh\n{code}```")
    return "\n".join(texts)


def command_lines(text):
    """Each `ci-gpu COMMAND` in the text's code, as the command and the flags that are ci-gpu's."""
    blocks = re.findall(r"(?s)```(?:sh|yaml|groovy|cmake)\n(.*?)```", text)
    spans = re.findall(r"`([^`\n]+)`", text)
    for code in [*blocks, *spans]:
        without_comments = re.sub(r" # .*", "", code.replace("\\\n", " "))
        for command, rest in re.findall(r"(?<![\w-])ci-gpu ([a-z][a-z-]+)([^\n|;&)]*)", without_comments):
            own_words = re.split(r"\s\[?--\s", rest)[0]
            yield command, re.findall(r"(?<![\w-])--[a-z][a-z-]*", own_words)
