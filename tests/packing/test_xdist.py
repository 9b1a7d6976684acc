"""Packing under xdist, on a driver that refuses what does not fit."""

import json
import os
import signal
from pathlib import Path

import pytest

from ci_gpu.model.units import NS_PER_S
from ci_gpu.packing import feed
from tests.packing.suite import company, events, pack, pytest_of, start, starts, summary, write
from tests.support.nvidia import GIB
from tests.support.waiting import wait_for

MIXED = """
@pytest.mark.parametrize("n", range(4))
@needs(3)
def test_small(n):
    with using(2):
        meet("small", 2)

@pytest.mark.parametrize("n", range(3))
@needs(61)
def test_large(n):
    use(60, 0.3)
"""


def test_small_tests_share_the_card_and_large_ones_take_turns(program, gpu):
    write(program, MIXED)
    done = pack(program, "-n", "3")
    assert "7 passed" in done.stdout
    assert len(starts(program)) == 7
    assert not events(program, "refused")
    assert "Packing ran 7 tests" in summary(done)
    assert "in a row" not in summary(done)


@pytest.mark.parametrize("pid_offset", [0, 100_000], ids=["with pids", "in a PID namespace"])
def test_a_neighbours_memory_is_not_booked_again(program, nvidia, gpu, pid_offset):
    nvidia.set(pid_offset=pid_offset)
    gpu.hold(30 * GIB)
    write(program, "@pytest.mark.parametrize('n', range(4))\n@needs(31)\ndef test_it(n): use(30, 0.3)")
    pack(program, "-n", "2")
    assert len(starts(program)) == 4
    assert not events(program, "refused")


def test_a_run_without_history_is_one_at_a_time_and_teaches_the_next(program, gpu):
    write(
        program,
        """
        @pytest.mark.parametrize("size_gib", [60, 59, 2, 3])
        def test_it(size_gib):
            with using(size_gib):
                from tests.pytorch.job import be_seen
                be_seen()
                if "MEETS" in os.environ:
                    meet("two", 2)
                else:  # The timetable would let a worker wait for a test that is known to be quicker.
                    time.sleep(0.3)
        """,
    )
    flags = ("--pack", "--baseline", "baseline.json")
    assert "4 tests ran alone" in summary(pack(program, "-n", "2", flags=flags))
    assert not any(company(program).values())
    program.run("baseline", "add", "--strict", "baseline.json", program.recording)
    done = pack(program, "-n", "2", flags=flags, MEETS=1, CI_GPU_DIR=program.folder / "second")
    assert not events(program, "refused")
    assert "alone" not in summary(done)
    # The summary's sentence about it depends on how long the tests happened to take.
    assert (
        program.report(program.folder / "second", "--baseline", "baseline.json")["packing"]["in_a_row_s"] > 0
    )


def test_a_test_of_nearly_the_whole_card_runs_last_on_one_of_the_first_workers(program, gpu):
    write(
        program,
        """
        @needs(78.9)
        def test_whole(): use(78.3)

        @pytest.mark.ci_gpu(alone=True, need="1GiB")
        def test_benchmark(): use(1)

        @pytest.mark.parametrize("n", range(4))
        @needs(2)
        def test_small(n): use(1, 0.05)
        """,
    )
    pack(program, "-n", "2")
    *earlier, whole = events(program, "start")
    assert whole["test"] == "test_whole"
    assert len({each["pid"] for each in earlier}) == 2
    assert whole["pid"] in {each["pid"] for each in earlier}
    assert company(program)["test_benchmark"] == set()
    assert not events(program, "refused")


@pytest.mark.parametrize("release", [None, "pytest3.8"], ids=["this xdist", "xdist 3.5 on Python 3.8"])
def test_a_killed_worker_frees_its_share_and_its_test_fails(program, gpu, release):
    write(
        program,
        """
        @needs(61)
        def test_killed():
            with using(60):
                os.kill(os.getpid(), signal.SIGKILL)

        @pytest.mark.parametrize("n", range(3))
        @needs(61)
        def test_large(n): use(60)
        """,
    )
    assert "1 failed, 3 passed" in pack(program, "-n", "2", command=pytest_of(release), status=1).stdout
    assert starts(program).count("test_killed") == 1
    assert not events(program, "refused")


def test_a_crash_of_the_last_worker_loses_none_of_its_other_tests(program, gpu):
    write(program, "@needs(79)\ndef test_crash(): os._exit(1)\n@needs(78.9)\ndef test_after(): use(78.3)")
    assert "1 failed, 1 passed" in pack(program, "-n", "2", status=1).stdout


def test_a_crash_fails_the_run_where_no_worker_may_be_restarted(program, gpu):
    write(program, "@needs(1)\ndef test_crash(): os._exit(1)\ndef test_new(): pass")
    assert "crashed" in pack(program, "-n", "2", "--max-worker-restart", "0", status=1).stdout


def test_ctrl_c_ends_a_run_in_which_a_worker_waits(program, gpu):
    write(
        program,
        """
        @pytest.mark.parametrize("n", range(4))
        @needs(61)
        def test_it(n):
            wait_until(waiting)
            note("waits")
            wait_until(bool)
        """,
    )
    process = start(program, "-n", "2", start_new_session=True)
    wait_for(lambda: events(program, "waits"))
    os.killpg(process.pid, signal.SIGINT)
    assert "KeyboardInterrupt" in program.finish(process, 2).stdout
    program.wait_for_no_process()


@pytest.mark.parametrize("dist", ["loadgroup", "loadscope"])
def test_a_group_or_a_class_stays_on_one_worker_in_its_order(program, gpu, dist):
    source = """
        @pytest.mark.xdist_group("NAME")
        class TestNAME:
            @needs(3)
            def test_NAME1(self):
                with using(2):
                    meet("both", 2)
            @needs(61)
            def test_NAME2(self): use(60)
            @needs(3)
            def test_NAME3(self): use(2)
            @pytest.mark.skipif(True, reason="so it has no history")
            def test_NAME4(self): pass
        """
    write(program, source.replace("NAME", "a") + source.replace("NAME", "b"))
    pack(program, "-n", "2", "--dist", dist)
    by_pid = {}
    for each in events(program, "start"):
        by_pid.setdefault(each["pid"], []).append(each["test"][5:7])
    assert sorted(by_pid.values()) == [["a1", "a2", "a3"], ["b1", "b2", "b3"]]
    assert not events(program, "refused")


def test_waiting_counts_for_no_timeout_and_no_duration_and_reruns_still_work(program, gpu):
    write(
        program,
        """
        @pytest.mark.parametrize("n", range(2))
        @needs(61)
        @pytest.mark.timeout(3)
        def test_large(n):
            assert signal.setitimer(signal.ITIMER_REAL, 0)[0], "the timeout was not running"
            with using(60):
                if not any(each["event"] == "first" for each in events()):
                    note("first")
                    wait_until(waiting)
                    time.sleep(3.1)

        @needs(1)
        @pytest.mark.flaky(reruns=1)
        def test_flaky():
            with using(0.1):
                assert attempts("test_flaky") == 2
        """,
    )
    done = pack(program, "-n", "3", "-p", "pytest_timeout", "-p", "pytest_rerunfailures")
    assert "3 passed, 1 rerun" in done.stdout
    report = program.report()
    assert report["packing"]["passed_only_alone"] == []
    first, second = (test for test in report["tests"] if "large" in test["id"])
    assert second["start_s"] >= first["start_s"] + 3.1


def test_tests_take_turns_once_the_sidecar_is_dead(program, gpu):
    write(
        program,
        """
        @pytest.mark.parametrize("n", range(6))
        @needs(3)
        def test_it(n):
            with using(2):
                meet("both", 2)
                wait_until((FOLDER / "expired").exists)
                time.sleep(0.15)
        """,
    )
    process = start(program, "-n", "2")
    wait_for(lambda: len(events(program, "both")) == 2)
    kill_sidecar(program)
    expire_readings(program)
    (program.folder / "expired").touch()
    assert "6 passed" in program.finish(process).stdout
    assert [company(program)[test] for test in starts(program)[2:]] == [set()] * 4


def kill_sidecar(program):
    lock_inode = (program.recording / "sampler.lock").stat().st_ino
    with open("/proc/locks") as locks:
        [pid] = [line.split()[4] for line in locks if f":{lock_inode} " in line]
    os.kill(int(pid), signal.SIGKILL)
    wait_for(lambda: f":{lock_inode} " not in Path("/proc/locks").read_text())


def expire_readings(program):
    """Saves waiting for the few seconds after which the last readings expire by themselves."""
    folder = program.recording / "private/inbox/pack"
    readings = feed.read_readings(folder)
    assert readings.expires_ns < feed.now_ns() + 6 * NS_PER_S
    (folder / feed.READINGS).write_text(json.dumps(readings._replace(expires_ns=feed.now_ns())))


def test_a_shared_server_counts_once_for_its_own_tests_and_is_in_the_way_of_others(program, gpu):
    write(
        program,
        """
        from tests.pytorch.job import server as start_server

        @pytest.fixture(scope="class")
        def server():
            with start_server(45):
                yield

        class TestServer:
            @needs(47)
            def test_1(self, server): use(0.1)
            @needs(47)
            def test_2(self, server):
                with using(0.1):
                    meet("both", 2)
            @needs(2)
            def test_without_it(self): use(1, 0.5)

        class TestOthers:
            @needs(3)
            def test_small(self):
                with using(2):
                    meet("both", 2)
            @needs(41)
            def test_large(self): use(40)
        """,
    )
    pack(program, "-n", "2", "--dist", "loadscope")
    assert starts(program)[-1] == "test_large"
    assert not events(program, "refused")


def test_without_pack_or_without_a_gpu_nothing_waits(program, nvidia):
    write(
        program,
        "@pytest.mark.parametrize('n', range(2))\n@needs(61)\ndef test_it(n): meet(os.environ['RUN'], 2)",
    )
    assert "Packing" not in summary(pack(program, "-n", "2", RUN="no GPU"))
    nvidia.add_gpu()
    assert "Packing" not in summary(pack(program, "-n", "2", flags=["--tests"], RUN="no flag"))
