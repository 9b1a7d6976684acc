/* nvidia-smi: -L, --query-gpu, --query-compute-apps and --query-remapped-rows as CSV, -i, and -lms. It reads through nvml.c. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <signal.h>

#include "core.h"

#define MIB(bytes) ((unsigned long long)((bytes) + (1 << 20) - 1) >> 20)
#define FIELD(name, call, unit, ...)                              \
    if (!strcmp(field, name)) {                                   \
        if (!device) return 1;                                    \
        nvmlReturn_t error = call;                                \
        if (error) fputs(failure(error), stdout);                 \
        else printf(__VA_ARGS__), fputs(units ? unit : "", stdout); \
        return 1;                                                 \
    }

static int units = 1, remapped_rows;
static const char *COMPUTE_MODES[] = {"Default", "Exclusive_Thread", "Prohibited", "Exclusive_Process"};
static const char *ACTIONS[] = {"None", "Reset", "Reboot", "Drain P2P", "Drain and Reset"};

static const char *failure(nvmlReturn_t error) {
    switch (error) {
    case NVML_ERROR_NOT_SUPPORTED: return "[N/A]";
    case NVML_ERROR_NO_PERMISSION: return "[Insufficient Permissions]";
    case NVML_ERROR_GPU_IS_LOST: return "[GPU is lost]";
    case NVML_ERROR_RESET_REQUIRED: return "[GPU requires reset]";
    default: return "[Unknown Error]";
    }
}

/* Returns whether the field is known. With no device it prints nothing. */
static int print_cell(const char *field, nvmlDevice_t device, nvmlProcessInfo_t *process) {
    char text[96];
    unsigned number, other;
    int major, minor;
    unsigned long long wide;
    nvmlUtilization_t rates;
    nvmlPciInfo_t pci;
    nvmlComputeMode_t mode;
    nvmlFieldValue_t action = {.fieldId = NVML_FI_DEV_GET_GPU_RECOVERY_ACTION};
    nvmlMemory_v2_t memory = {.version = nvmlMemory_v2};
    if (!strcmp(field, state->unknown_field)) return 0;
    FIELD("index", nvmlDeviceGetIndex(device, &number), "", "%u", number)
    FIELD("uuid", nvmlDeviceGetUUID(device, text, sizeof text), "", "%s", text)
    FIELD("gpu_uuid", nvmlDeviceGetUUID(device, text, sizeof text), "", "%s", text)
    FIELD("name", nvmlDeviceGetName(device, text, sizeof text), "", "%s", text)
    FIELD("driver_version", 0, "", "%s", state->driver_version)
    FIELD("pci.bus_id", nvmlDeviceGetPciInfo_v3(device, &pci), "", "%s", pci.busId)
    FIELD("compute_cap", nvmlDeviceGetCudaComputeCapability(device, &major, &minor), "", "%d.%d", major, minor)
    FIELD("compute_mode", nvmlDeviceGetComputeMode(device, &mode), "", "%s", COMPUTE_MODES[mode])
    FIELD("display_active", 0, "", "Disabled")
    FIELD("mig.mode.current", nvmlDeviceGetMigMode(device, &number, &other), "", number ? "Enabled" : "Disabled")
    FIELD("utilization.gpu", nvmlDeviceGetUtilizationRates(device, &rates), " %", "%u", rates.gpu)
    FIELD("memory.used", nvmlDeviceGetMemoryInfo_v2(device, &memory), " MiB", "%llu", MIB(memory.used))
    FIELD("memory.free", nvmlDeviceGetMemoryInfo_v2(device, &memory), " MiB", "%llu", MIB(memory.free))
    FIELD("memory.total", nvmlDeviceGetMemoryInfo_v2(device, &memory), " MiB", "%llu", MIB(memory.total))
    FIELD("temperature.gpu", nvmlDeviceGetTemperature(device, 0, &number), "", "%u", number)
    FIELD("power.draw", nvmlDeviceGetPowerUsage(device, &number), " W", "%.2f", number / 1000.0)
    FIELD("power.limit", nvmlDeviceGetPowerManagementLimit(device, &number), " W", "%.2f", number / 1000.0)
    FIELD("enforced.power.limit", nvmlDeviceGetEnforcedPowerLimit(device, &number), " W", "%.2f", number / 1000.0)
    FIELD("power.default_limit", nvmlDeviceGetPowerManagementDefaultLimit(device, &number), " W", "%.2f", number / 1000.0)
    FIELD("ecc.errors.corrected.volatile.total", nvmlDeviceGetTotalEccErrors(device, 0, 0, &wide), "", "%llu", wide)
    FIELD("ecc.errors.uncorrected.volatile.total", nvmlDeviceGetTotalEccErrors(device, 1, 0, &wide), "", "%llu", wide)
    if (driver_major() >= 570) FIELD("gpu_recovery_action", nvmlDeviceGetFieldValues(device, 1, &action), "", "%s", ACTIONS[action.value.uiVal])
    if (driver_major() >= 570 || remapped_rows) {
        FIELD("remapped_rows.pending", nvmlDeviceGetRemappedRows(device, &other, &other, &number, &other), "", "%s", number ? "Yes" : "No")
        FIELD("remapped_rows.failure", nvmlDeviceGetRemappedRows(device, &other, &other, &other, &number), "", "%s", number ? "Yes" : "No")
    }
    FIELD("fan.speed", nvmlDeviceGetFanSpeed(device, &number), " %", "%u", number)
    FIELD("clocks.current.sm", nvmlDeviceGetClockInfo(device, NVML_CLOCK_SM, &number), " MHz", "%u", number)
    FIELD("clocks_throttle_reasons.active", nvmlDeviceGetCurrentClocksThrottleReasons(device, &wide), "", "0x%016llX", wide)
    FIELD("pid", 0, "", "%u", process->pid)
    FIELD("used_gpu_memory", process->usedGpuMemory == -1ULL ? NVML_ERROR_NOT_SUPPORTED : 0, " MiB", "%llu", MIB(process->usedGpuMemory))
    return 0;
}

static void print_row(char **fields, nvmlDevice_t device, nvmlProcessInfo_t *process) {
    for (char **field = fields; *field; field++) {
        print_cell(*field, device, process);
        if (!field[1] && state->cut_lines) fflush(stdout), usleep(state->cut_lines);
        fputs(field[1] ? ", " : "\n", stdout);
    }
    fflush(stdout);
}

static void print_listing(unsigned index, nvmlDevice_t device) {
    Unit *gpu = (Unit *)device;
    printf("GPU %u: %s (UUID: %s)\n", index, gpu->name, gpu->uuid);
    for (unsigned number = 0; number < 7; number++) {
        Unit *slice;
        if (gpu->mig && !nvmlDeviceGetMigDeviceHandleByIndex(device, number, (nvmlDevice_t *)&slice))
            printf("  MIG %-11s Device %2u: (UUID: %s)\n", strrchr(slice->name, ' ') + 1, number, slice->uuid);
    }
}

static int is_chosen(const char *chosen, Unit *gpu) {
    char padded[8192], index[24];
    snprintf(padded, sizeof padded, ",%s,", chosen ?: gpu->uuid);
    snprintf(index, sizeof index, ",%d,", (int)gpu->index);
    return strstr(padded, gpu->uuid) || strstr(padded, index);
}

/* A GPU whose handle cannot be had fails the whole query, unless -i leaves it out. */
static int print_round(char **fields, int apps, const char *chosen) {
    int status = 0;
    EACH_UNIT(gpu) if (gpu->parent < 0 && is_chosen(chosen, gpu)) {
        nvmlDevice_t device;
        nvmlProcessInfo_t processes[256];
        unsigned count = LENGTH(processes);
        if (nvmlDeviceGetHandleByIndex_v2(gpu->index, &device)) {
            printf("Unable to determine the device handle for GPU%d: Unknown Error\n", (int)gpu->index);
            status = 255;
            if (*fields) break;
        } else if (!*fields) print_listing(gpu->index, device);
        else if (!apps) print_row(fields, device, NULL);
        else if (!nvmlDeviceGetComputeRunningProcesses_v2(device, &count, processes))
            for (unsigned i = 0; i < count; i++) print_row(fields, device, &processes[i]);
    }
    fflush(stdout);
    return status;
}

static void leave(int signal_number) { _exit(0); }

int main(int count, char **arguments) {
    char *fields[64] = {0}, *query = NULL, *chosen = NULL;
    int apps = 0, header = 1, loop_ms = 0, status;
    signal(SIGTERM, leave);
    for (char **argument = arguments + 1; *argument; argument++) {
        if (!strncmp(*argument, "--query-", 8)) query = strchr(*argument, '=') + 1, apps = !!strstr(*argument, "-apps="), remapped_rows = !!strstr(*argument, "-rows=");
        else if (!strncmp(*argument, "--format=", 9)) header = !strstr(*argument, "noheader"), units = !strstr(*argument, "nounits");
        else if (!strcmp(*argument, "-i")) chosen = *++argument;
        else if (!strcmp(*argument, "-lms")) loop_ms = atoi(*++argument);
        else if (!strcmp(*argument, "-l")) loop_ms = 1000 * atoi(*++argument);
        else if (strcmp(*argument, "-L")) return puts("Invalid combination of input arguments."), 2;
    }
    if ((status = enter(call_number("nvidia-smi"), NULL) ?: nvmlInitWithFlags(0))) {
        const char *cause = status == NVML_ERROR_LIB_RM_VERSION_MISMATCH ? "Driver/library version mismatch" : "Unknown Error";
        if (status == NVML_ERROR_DRIVER_NOT_LOADED) puts("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.");
        else printf("Failed to initialize NVML: %s\n", cause);
        return status > 255 ? 255 : status;
    }
    if (!state->unit_count) return puts("No devices were found"), 6;
    for (int i = 0; query && (fields[i] = strsep(&query, ",")); i++)
        if (!print_cell(fields[i], NULL, NULL)) return printf("Field \"%s\" is not a valid field to query.\n\n", fields[i]), 2;
    for (char **field = fields; header && *field; field++) printf("%s%s", *field, field[1] ? ", " : "\n");
    while (!(status = print_round(fields, apps, chosen)) && loop_ms) usleep(loop_ms * 1000);
    return status;
}
