"""Every deadline in ci-gpu, in seconds.

The sidecar promises to exit within 2.5 s of SIGTERM. Its shutdown fits into that time as follows:

0 s   The signal arrives, or the run ends for another reason. The current tick is interrupted.
1.3   The devices' health has been read one last time (LAST_READ_S), and the probes are asked to exit.
2.0   The export gives up (EXPORT_ENDS_S). The probes have had PROBE_EXIT_S to exit in the meantime.
2.3   After a signal, the watchdog terminates the process, whatever it is doing (WATCHDOG_S).
2.5   The process must have exited (GONE_AFTER_SIGNAL_S).
"""

# The end of a run.
GONE_AFTER_SIGNAL_S = 2.5
LAST_READ_S = 1.3  # also limits the health read before a pause; a fast driver needs only milliseconds
EXPORT_ENDS_S = 2.0
WATCHDOG_S = 2.3
PROBE_EXIT_S = 0.5
LEAST_PROBE_EXIT_S = 0.05  # the probes' time to exit if the export has used up PROBE_EXIT_S
PROBE_SIGNAL_STEP_S = 0.2  # a probe that was asked to exit gets SIGTERM after this, and later SIGKILL
STDERR_S = 0.1  # to wait for room in stderr if it is a full pipe
LAST_EXPORT_S = 1.6  # the limit on the final export, even if more time is left
# vLLM's CI waits for the sampler after each command, and uploads its spool folder when the job ends. With a
# spool, the final export therefore gets less time, and even less if the endpoint is the receiver to which the
# spool will be uploaded anyway.
LAST_EXPORT_WITH_SPOOL_S = 0.7
LAST_EXPORT_TO_SPOOLS_RECEIVER_S = 0.2

# How long a command waits for a sidecar.
SIDECAR_START_S = 10
FIRST_SAMPLE_IN_START_S = 0.5  # short, since a slow driver must not hold up the job
FIRST_SAMPLE_IN_RUN_S = 2  # longer, since this sample shows the devices' state before the command
FIRST_SAMPLE_IN_API_S = 5
FIRST_SAMPLE_IF_STRICT_S = 10
DISCOVERY_S = 5  # to learn whether a running sampler covers a command's devices
STOP_S = 4
PAUSE_S = 5  # for the sampler to release the driver
PAUSE_LOCK_S = 1  # to take the lock that asks for a pause
BUSY_DIRECTORY_S = 0.1  # to wait for a lock that another process holds only briefly, to test it
SUMMARY_S = 8  # for the summary that `run` prints...
SUMMARY_S_PER_MIB = 2  # ...and this much more for each MiB of the recording
GROUP_WITNESS_S = 1  # to learn whether a signal was sent to the whole process group
NEXT_TICKS_S = 3  # with --exit-on-node-fault, for the ticks that may explain a command's failure
TASK_TURN_S = 15  # for another task on the node to start or stop the sampler that they share
TASK_RECORDED_S = 1  # for that sampler to record a task's failure
CANCEL_NOTICE_S = 1  # after a signal in a scheduler's job, for `run` to say that the job was signalled too
SCHEDULER_S = 1.5  # for a scheduler to tell the job's time limit; it must be below FIRST_SAMPLE_IN_RUN_S

# Ending the job's processes, with --kill-on-stall or --kill-leftovers. Each wait is over once they are gone.
AFTER_SIGINT_S = 9  # for pytest to write its reports; xdist first waits 5 s for an interrupted worker
AFTER_SIGINT_AT_MOST_S = 60  # with the time that a crowded host keeps the processes waiting
AFTER_SIGTERM_S = 2
AFTER_SIGKILL_S = 8  # a process that has a large context takes seconds to die
AFTER_SIGNAL_IF_HURRIED_S = 0.25  # replaces each of those once the job is cancelled
MEMORY_FREED_S = 30  # for the driver to free the memory of ended processes
READ_VARIABLES_S = 0.5  # to read a process's variables from /proc
# With those settings, a command waits this much longer for the sidecar.
ENDING_S = AFTER_SIGINT_AT_MOST_S + 2 * (AFTER_SIGTERM_S + AFTER_SIGKILL_S) + MEMORY_FREED_S

# Drivers and vendors' tools.
CALL_S = 2.0  # one call into a driver
CALL_WHILE_OPENING_S = 60.0  # one call while the driver is being initialized
UNRESPONSIVE_S = 10.0  # a device that has not answered for this long has a fault
TOOL_IN_TICK_S = 1.5  # a tool that takes longer continues in the background...
TOOL_S = 15.0  # ...and is stopped after this
QUICK_TOOL_S = 1.0  # for a tool that only lists processes or prints an address
FILL_IN_S = 3.0  # in a snapshot, for a tool to report the utilization or memory that a library lacks
NVIDIA_SMI_START_S = 55  # for all device discovery calls; without persistence mode the first takes 30 s
NEURON_MONITOR_START_S = 3  # in a snapshot; the tool's first record of a workload comes after 1 s
CUDA_LOOKUP_S = 20  # for the process that asks CUDA for the devices' UUIDs
TPU_SERVICE_S = 1.0  # the service runs inside the job's process, which may be stopped or starved
CAPTURE_S = 45.0  # for all of `doctor --capture`
CONTAINER_ENGINE_S = 10.0  # for Docker or Podman to answer

# Receivers.
REQUEST_S = 10.0  # the default of OTEL_EXPORTER_OTLP_TIMEOUT...
LONGEST_REQUEST_S = 300.0  # ...and the most that it can be set to
TOKEN_COMMAND_S = 10.0
OIDC_REQUEST_S = 8  # the request is made inside a token command, so it must be below TOKEN_COMMAND_S
FLUSH_WAIT_S = 60  # to wait for another flush, or for a receiver that asks to retry later
DOCTOR_REQUEST_S = 5.0
DOCTOR_ENDPOINT_S = 20.0  # also covers the token command, and a name server that does not answer

# The steps of a job's last hook. Each is a pair: (normal deadline, deadline after the job was cancelled).
# After a cancellation, the job's command and all later hooks share about 10 s.
HOOK_FLUSH_S = (10, 1)
HOOK_UPLOAD_S = (60, 2)
HOOK_ANNOTATE_S = (30, 4)

# Baselines.
BASELINE_LOCK_S = 300  # to wait while other jobs add their runs
CACHE_REQUEST_S = 20  # one request to GitHub's cache
CACHE_RETRY_WAITS_S = (0.5, 2)  # before the second and the third attempt at such a request

# The commands that read the devices themselves, without a sidecar.
LEAST_LOOK_S = 4  # the minimum for a snapshot: enough to give up on a hung device and read the others
SNAPSHOT_EXIT_S = 0.6  # for the probes to release the driver
PICK_TURN_S = 20  # to wait while another `pick` chooses its devices
