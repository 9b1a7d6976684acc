"""Every deadline, and how those of the end add up to the 2.5 s after SIGTERM.

0 s   the signal, or any other end; the tick that is under way is cut short
1.3   health has been read once more (LAST_READ_S), and the probes are dismissed
2.0   the export gives up (EXPORT_ENDS_S); the probes have had PROBE_EXIT_S meanwhile
2.3   after a signal, the watchdog ends the process, whatever it is doing (WATCHDOG_S)
2.5   the promise (GONE_AFTER_SIGNAL_S)
"""

GONE_AFTER_SIGNAL_S = 2.5
LAST_READ_S = 1.3  # also before a pause; a quick driver takes milliseconds
EXPORT_ENDS_S = 2.0
WATCHDOG_S = 2.3
PROBE_EXIT_S = 0.5
LEAST_PROBE_EXIT_S = 0.05  # after an export that has taken all of that
PROBE_SIGNAL_STEP_S = 0.2  # a dismissed probe gets SIGTERM after this, and SIGKILL after twice this
STDERR_S = 0.1  # for room in a full pipe
LAST_EXPORT_S = 1.6  # the most that the export gets of the time that is left
# vLLM waits for the sampler after each command, and uploads the spool when the job ends.
LAST_EXPORT_WITH_SPOOL_S = 0.7
LAST_EXPORT_TO_SPOOLS_RECEIVER_S = 0.2

# How long a command waits for a sidecar.
SIDECAR_START_S = 10
FIRST_SAMPLE_IN_START_S = 0.5  # a slow driver must not hold up the job
FIRST_SAMPLE_IN_RUN_S = 2  # it shows what was there before the command
FIRST_SAMPLE_IN_API_S = 5
FIRST_SAMPLE_IF_STRICT_S = 10
DISCOVERY_S = 5  # to learn whether a running sampler has a command's devices
STOP_S = 4
PAUSE_S = 5
PAUSE_LOCK_S = 1
BUSY_DIRECTORY_S = 0.1  # for a lock that another process is only testing
SUMMARY_S, SUMMARY_S_PER_MIB = 8, 2  # of the recording
GROUP_WITNESS_S = 1
NEXT_TICKS_S = 3  # with --exit-on-node-fault, after a command has failed under the job's sampler

# Drivers and vendors' tools.
CALL_S = 2.0
CALL_WHILE_OPENING_S = 60.0
UNRESPONSIVE_S = 10.0  # a device that has not answered for this long has a fault
TOOL_IN_TICK_S, TOOL_S = 1.5, 15.0  # after the first it goes on in the background
QUICK_TOOL_S = 1.0  # for a list of processes, or an address
FILL_IN_S = 3.0  # in a single look, for a tool to give the utilization or memory that a library lacks
NVIDIA_SMI_START_S = 55  # for all runs of a discovery; without persistence mode the first takes 30 s
NEURON_MONITOR_START_S = 3  # for a look; its first record of a workload comes after a period of 1 s
CUDA_LOOKUP_S = 20
TPU_SERVICE_S = 1.0  # it runs inside the job's process, which may be stopped or starved
CAPTURE_S = 45.0
CONTAINER_ENGINE_S = 10.0

# Receivers.
REQUEST_S, LONGEST_REQUEST_S = 10.0, 300.0  # the default and the limit of OTEL_EXPORTER_OTLP_TIMEOUT
TOKEN_COMMAND_S = 10.0
OIDC_REQUEST_S = 8  # inside a token command
FLUSH_WAIT_S = 60  # for another flush, and for a receiver that asks for a pause
DOCTOR_REQUEST_S = 5.0
DOCTOR_ENDPOINT_S = 20.0  # also covers the token command, and a name server that does not answer

# A job's last hook: as usual, and after a cancel, when the command and all later hooks share about 10 s.
HOOK_FLUSH_S = (10, 1)
HOOK_UPLOAD_S = (60, 2)
HOOK_ANNOTATE_S = (30, 4)

BASELINE_LOCK_S = 300  # while other jobs add their runs
CACHE_REQUEST_S = 20  # to GitHub's cache
CACHE_RETRY_WAITS_S = (0.5, 2)  # before its second and third attempt

# The commands that look at the devices themselves.
LEAST_LOOK_S = 4  # enough to give up on a device that hangs, and to read the others
SNAPSHOT_EXIT_S = 0.6  # for the probes to let go of the driver
PICK_TURN_S = 20  # while another pick chooses
