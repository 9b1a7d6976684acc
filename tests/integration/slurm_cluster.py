"""A real Slurm cluster of two nodes with two simulated GPUs each, in a private network and a folder."""

import os
import subprocess
import sysconfig
from pathlib import Path

from tests.support.nvidia import Nvidia
from tests.support.program import need_program
from tests.support.waiting import TIMEOUT_S, wait_for

NODES = ("node1", "node2")
# Only the test can reach the cluster's network, so the cluster needs no key.
_CONFIGURATION = """
ClusterName=test
SlurmctldHost=controller(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
PluginDir={plugins}
PlugStackConfig={folder}/plugstack.conf
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
MessageTimeout=60
ReturnToService=2
GresTypes=gpu
NodeName=node1 NodeAddr=127.0.0.1 Port=7001 CPUs=8 Gres=gpu:2
NodeName=node2 NodeAddr=127.0.0.1 Port=7002 CPUs=8 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""
# Slurm wants a device file for each GPU, and never opens it.
_GPUS = "Name=gpu File={folder}/gpu[0-1] Flags=nvidia_gpu_env\n"
# Each node has a driver of its own, whatever the job was submitted with.
_TASK_PROLOG = """#!/bin/sh
echo "export SIMULATED_NVIDIA_STATE={folder}/$SLURMD_NODENAME/state"
"""


class Cluster:
    def __init__(self, folder, network):
        self.folder = folder
        self._network = network
        root = Path(need_program("slurmctld")).resolve().parents[1]
        libraries = root / "lib" / sysconfig.get_config_var("MULTIARCH")
        for daemon in ("slurmctld", "slurmd", "slurmstepd"):  # each acts as one only under this name
            (folder / daemon).symlink_to(root / "sbin" / f"{daemon}-wlm")
        self._search_paths = {"PATH": root / "bin", "LD_LIBRARY_PATH": f"{libraries}:{libraries}/slurm-wlm"}
        self._write_files(libraries / "slurm-wlm")
        self.drivers = {node: self._make_driver(node) for node in NODES}
        self._env = self.install({"PATH": os.defpath})
        self._start("controller", "slurmctld", "-D")
        for node in NODES:
            self._start(node, "slurmd", "-D", "-N", node, "-d", folder / "slurmstepd")
        wait_for(lambda: self.ask("sinfo", "-hNo", "%t").split() == ["idle"] * len(NODES), "idle nodes")

    def install(self, env):
        """A process that is started with `env` now has Slurm's commands, and the driver's library."""
        self.drivers[NODES[0]].install(env)
        for name, path in self._search_paths.items():
            env[name] = f"{path}:{env[name]}"
        env["SLURM_CONF"] = str(self.folder / "slurm.conf")
        return env

    def ask(self, *command):
        done = subprocess.run(
            [*self._network.prefix, *command],
            env=self._env,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
        )
        return done.stdout.strip()

    def start(self, program, script):
        """Starts a shell script on the login node. Its stderr is in its stdout."""
        env = self.install(dict(program.env))
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = [*self._network.prefix, "sh", "-c", script]
        return subprocess.Popen(command, env=env, cwd=program.cwd, text=True, **streams)

    def _write_files(self, plugins):
        prolog = self.folder / "task-prolog"
        prolog.write_text(_TASK_PROLOG.format(folder=self.folder))
        prolog.chmod(0o755)
        configuration = _CONFIGURATION.format(folder=self.folder, plugins=plugins)
        (self.folder / "slurm.conf").write_text(f"{configuration}TaskProlog={prolog}\n")
        (self.folder / "gres.conf").write_text(_GPUS.format(folder=self.folder))
        (self.folder / "plugstack.conf").touch()
        (self.folder / "gpu0").symlink_to("/dev/null")
        (self.folder / "gpu1").symlink_to("/dev/zero")

    def _make_driver(self, node):
        driver = Nvidia(self.folder / node)
        for index in range(2):
            driver.add_gpu(uuid=f"GPU-0000000{node[-1]}-0000-0000-0000-00000000000{index}", utilization=50)
        return driver

    def _start(self, host, daemon, *arguments):
        with_own_name = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', host]
        command = [*self._network.prefix, *with_own_name, self.folder / daemon, *arguments]
        with open(self.folder / f"{host}.log", "w") as log:
            subprocess.Popen(
                command, env=self._env, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
