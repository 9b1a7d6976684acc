from tests.support.program import need_program
from tests.support.receiver import Receiver, make_certificates
from tests.support.waiting import wait_for


def receiver_answers(fault, scene):
    scene.receiver.always = fault
    scene.begin_sampling()
    wait_for(lambda: scene.receiver.requests, "a request")
    scene.program.wait_for_samples(5)


def receiver_down(comes_back, scene):
    scene.receiver.go_down()
    scene.begin_sampling()
    scene.program.wait_for_samples(8)
    if comes_back:
        scene.receiver.come_up()
        wait_for(scene.receiver.events, "the backlog")
    else:
        yield
        scene.receiver.come_up()


def bad_certificate(scene):
    with Receiver(tls=make_certificates(scene.program.folder, openssl=need_program("openssl"))) as untrusted:
        scene.program.env["CI_GPU_ENDPOINT"] = untrusted.url
        scene.begin_sampling()
        scene.program.wait_for_samples(8)
        yield
        assert untrusted.requests == []
    assert "certificate" in scene.stderr
