import pytest

from ci_gpu.export import retry
from tests.export.rig import Rig
from tests.support.receiver import Receiver


@pytest.fixture
def make_rig(tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "_LAST_RETRY_S", 0.005)  # the last tries at a busy receiver sleep in real time
    return lambda environ=None, **options: Rig(tmp_path / "recording", environ, **options)


@pytest.fixture
def rig_for(make_rig):
    def make(receiver, environ=None, **options):
        return make_rig(environ, endpoint=receiver.url, protocol=receiver.protocol, **options)

    return make


@pytest.fixture(params=["http/protobuf", "grpc"])
def protocol(request):
    return request.param


@pytest.fixture
def either_receiver(protocol):
    with Receiver(protocol) as receiver:
        yield receiver
