"""Runs one job on the real buildkite-agent, which talks to a stand-in for Buildkite's API."""

import gzip
import json
import os
import re
import shutil
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.program import ROOT, need_program
from tests.support.waiting import TIMEOUT_S

JOB_ID = "0190aaaa-0000-4000-8000-000000000001"
ACCESS_TOKEN = "bkaa-job-secret-0123456789"
PLUGIN_REPOSITORY = "https://github.com/OWNER/ci-gpu.git"  # as in the manual


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = json.dumps(self.server.job.answer(self.command, self.path, body)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def do_POST(self):
        self.do_GET()

    def do_PUT(self):
        self.do_GET()

    def log_message(self, *_):
        pass


def commit_all(folder):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-b", "main"], ["add", "."], [*author, "commit", "-m", "All files"]):
        subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True)


class Job:
    """A job as Buildkite sees it. Set `state` to "canceling" or "timing_out" to end it."""

    def __init__(self, program, network):
        self.state = "running"
        self.annotations = []
        self.artifacts = {}  # the content, by file name
        self.exit_status = None
        self.hooks = program.folder / "agent-hooks"
        self.hooks.mkdir()
        self._program = program
        self._network = network
        self._chunks = {}
        self._sockets = tempfile.TemporaryDirectory()  # the path of a socket must be short
        with network.entered():
            self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.job = self
        self._url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    @property
    def log(self):
        return b"".join(self._chunks[number] for number in sorted(self._chunks)).decode()

    def start(self, step, *flags, **variables):
        """Commits the files in `program.cwd`, and gives the agent a step of a pipeline to run on them."""
        program = self._program
        commit_all(program.cwd)
        self._variables = {
            "BUILDKITE_JOB_ID": JOB_ID,
            "BUILDKITE_LABEL": "GPU tests",
            "BUILDKITE_AGENT_NAME": "gpu-1",
            "BUILDKITE_ORGANIZATION_SLUG": "acme",
            "BUILDKITE_PIPELINE_SLUG": "models",
            "BUILDKITE_PIPELINE_PROVIDER": "private",
            "BUILDKITE_REPO": str(program.cwd),
            "BUILDKITE_BRANCH": "main",
            "BUILDKITE_COMMIT": "HEAD",
            "BUILDKITE_COMMAND": step["command"],
            **variables,
        }
        if "plugins" in step:
            self._publish_plugin()
            self._variables["BUILDKITE_PLUGINS"] = json.dumps(step["plugins"])
        (program.bin / "buildkite-agent").symlink_to(need_program("buildkite-agent"))
        command = [*self._network.prefix, "buildkite-agent", "start", "--token=registration-token"]
        command += [f"--endpoint={self._url}", f"--acquire-job={JOB_ID}", "--ping-mode=poll-only"]
        command += [f"--build-path={program.folder}/builds", f"--plugins-path={program.folder}/plugins"]
        command += [f"--hooks-path={self.hooks}", f"--sockets-path={self._sockets.name}"]
        command += [f"--config={os.devnull}"]  # instead of any that this machine has
        # The agent's default of 10 s is too little on a machine that is overloaded.
        command += [f"--cancel-grace-period={TIMEOUT_S}", *flags]
        with open(program.folder / "agent.log", "w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._agent = subprocess.Popen(command, env=program.env, cwd=program.folder, **streams)

    def finish(self):
        """Waits for the agent, and returns the exit status that it has reported."""
        self._agent.wait(2 * TIMEOUT_S)
        assert self.exit_status is not None, (self._program.folder / "agent.log").read_text()
        print(self.log)  # pytest shows it if the test fails
        assert "internal error" not in self.log
        return self.exit_status

    def run(self, step, *flags, **variables):
        self.start(step, *flags, **variables)
        return self.finish()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        self._sockets.cleanup()

    def answer(self, method, url, body):
        """Returns the API's answer to a request."""
        path, _, query = url.removeprefix(f"/jobs/{JOB_ID}").partition("?")
        match method, path:
            case "POST", "/register":
                intervals_s = {"ping_interval": 1, "job_status_interval": 1, "heartbeat_interval": 60}
                return {"id": "agent-1", "name": "gpu-1", "access_token": ACCESS_TOKEN, **intervals_s}
            case "PUT", "/acquire":
                return {"id": JOB_ID, "env": self._variables, "chunks_max_size_bytes": 100_000}
            case "GET", "":
                return {"state": self.state}
            case "POST", "/chunks":
                self._chunks[int(re.search(r"sequence=(\d+)", query)[1])] = gzip.decompress(body)
            case "POST", "/annotations":
                self.annotations.append(json.loads(body))
            case "POST", "/oidc/tokens":
                return {"token": f"oidc-token-for-{json.loads(body)['audience']}"}
            case "POST", "/artifacts":
                return self._upload_instructions(json.loads(body)["artifacts"])
            case "POST", "/upload":
                form = re.search(rb'(?s)filename="(.*?)".*?\r\n\r\n(.*)\r\n--', body)
                self.artifacts[form[1].decode()] = form[2].decode()
            case "PUT", "/finish":
                self.exit_status = int(json.loads(body)["exit_status"])
        return {}

    def _upload_instructions(self, artifacts):
        action = {"url": self._url, "method": "POST", "path": "/upload", "file_input": "file"}
        ids = [artifact["path"] for artifact in artifacts]
        return {"id": "batch", "artifact_ids": ids, "upload_instructions": {"action": action, "data": {}}}

    def _publish_plugin(self):
        """Makes Git take the plugin's repository from a folder."""
        repository = self._program.folder / "ci-gpu"
        shutil.copytree(ROOT / "buildkite-hooks", repository / "buildkite-hooks")
        commit_all(repository)
        redirect = f'[url "{repository}"]\ninsteadOf = {PLUGIN_REPOSITORY}\n'
        (self._program.folder / "home/.gitconfig").write_text(redirect)
