"""The work of a job that fails. It is copied into the job, and needs only the standard library.

FAILURE names the error. FATE is "fails", "recovers" (the error is caught and printed), or "recovers and
fails" (an assertion fails afterwards). With several ranks, only rank 1 has the error.
"""

import os
import resource
import signal
import socket
import sys
import traceback


def out_of_memory():
    if "torch" in sys.modules:
        import torch

        torch.empty(1 << 40, dtype=torch.uint8, device="cuda")
    raise RuntimeError("CUDA out of memory. Tried to allocate 1024.00 GiB.")


def device_assert():
    raise RuntimeError("CUDA error: device-side assert triggered")


def port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as first:
        socket.create_server(first.getsockname())


def disk_full():
    with open("/dev/full", "wb", buffering=0) as file:
        file.write(b"weights")


def download():
    import http.server
    import threading
    import urllib.request

    class Overloaded(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(503)

    with http.server.HTTPServer(("127.0.0.1", 0), Overloaded) as server:
        threading.Thread(target=server.handle_request).start()
        urllib.request.urlretrieve(f"http://127.0.0.1:{server.server_port}/model")


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if os.environ["FATE"] == "fails":
        os.kill(os.getpid(), signal.SIGSEGV)


def work(rank=1):
    if rank != 1:
        return
    try:
        globals()[os.environ["FAILURE"]]()
    except Exception:
        if os.environ["FATE"] == "fails":
            raise
        traceback.print_exc()
    assert os.environ["FATE"] == "recovers"


if __name__ == "__main__":
    work()
