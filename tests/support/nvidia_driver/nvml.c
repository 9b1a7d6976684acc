/* libnvidia-ml.so.1. A device handle is a pointer into the shared state. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

#include "core.h"

#define U ((Unit *)device)
#define OK NVML_SUCCESS
#define REQUIRE(condition, error) if (!(condition)) return NVML_ERROR_##error
#define ON_DEVICE REQUIRE(opened, UNINITIALIZED); REQUIRE(device, INVALID_ARGUMENT); ENTER(device)
#define ON_GPU ON_DEVICE; REQUIRE(U->parent < 0, INVALID_ARGUMENT)
#define ON_UNSPLIT_GPU ON_GPU; REQUIRE(!U->mig, NOT_SUPPORTED)
#define ON_SLICE ON_DEVICE; REQUIRE(U->parent >= 0, NOT_SUPPORTED)
#define GIVE(value) *out = (value); return OK
#define GIVE_TEXT(text) snprintf(out, size, "%s", text); return OK

enum { RING_PERIOD_US = 166667, RING_SLOTS = 72, GPM_LEAST_US = 100000 };
struct nvmlEventSet_st { int64_t next, first[MAX_UNITS]; unsigned long long registered[MAX_UNITS]; };
struct nvmlGpmSample_st { int64_t time_us; Unit *unit; };
static int opened;

const char *nvmlErrorString(nvmlReturn_t error) {
    return error == NVML_ERROR_GPU_NOT_FOUND ? "No GPUs were found" : "Unknown Error";
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags) { ENTER(NULL); opened++; return OK; }
nvmlReturn_t nvmlShutdown(void) { REQUIRE(opened, UNINITIALIZED); ENTER(NULL); opened--; return OK; }
nvmlReturn_t nvmlSystemGetDriverVersion(char *out, unsigned size) { ENTER(NULL); GIVE_TEXT(state->driver_version); }
nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *out) { ENTER(NULL); GIVE(12080); }

/* Handles */

static Unit *find(int64_t parent, unsigned index) {
    EACH_UNIT(unit) if (unit->parent == parent && unit->index == index) return unit;
    return NULL;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *out) {
    ENTER(NULL);
    *out = 0;
    EACH_UNIT(unit) *out += unit->parent < 0;
    return OK;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *out) {
    nvmlDevice_t device = (nvmlDevice_t)find(-1, index);
    ON_DEVICE;
    GIVE(device);
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *out) {
    ENTER(NULL);
    EACH_UNIT(unit) if (!strcmp(unit->uuid, uuid)) { GIVE((nvmlDevice_t)unit); }
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index, nvmlDevice_t *out) {
    ON_GPU;
    Unit *slice = find(U - state->units, index);
    REQUIRE(slice, NOT_FOUND);
    GIVE((nvmlDevice_t)slice);
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *out, unsigned *pending) { ON_GPU; GIVE(*pending = U->mig); }
nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *out) { ON_GPU; GIVE(7); }
nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t device, unsigned *out) { ON_DEVICE; GIVE(U->parent >= 0); }
nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t device, unsigned *out) { ON_SLICE; GIVE(U->gpu_instance); }
nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t device, unsigned *out) { ON_SLICE; GIVE(U->compute_instance); }

/* Inventory */

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *out, unsigned size) { ON_DEVICE; GIVE_TEXT(U->uuid); }
nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *out, unsigned size) { ON_DEVICE; GIVE_TEXT(U->name); }
nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *out) { ON_DEVICE; GIVE(U->index); }
nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned *out) { ON_GPU; GIVE(U->minor); }
nvmlReturn_t nvmlDeviceGetBrand(nvmlDevice_t device, nvmlBrandType_t *out) { ON_GPU; GIVE(NVML_BRAND_NVIDIA); }
nvmlReturn_t nvmlDeviceGetArchitecture(nvmlDevice_t device, nvmlDeviceArchitecture_t *out) { ON_GPU; GIVE(NVML_DEVICE_ARCH_HOPPER); }
nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *out, int *minor) { ON_GPU; *minor = 0; GIVE(9); }
nvmlReturn_t nvmlDeviceGetNumGpuCores(nvmlDevice_t device, unsigned *out) { ON_GPU; GIVE(16896); }
nvmlReturn_t nvmlDeviceGetCpuAffinity(nvmlDevice_t device, unsigned size, unsigned long *out) { ON_GPU; GIVE(U->cpu_mask); }
nvmlReturn_t nvmlDeviceGetEnforcedPowerLimit(nvmlDevice_t device, unsigned *out) { ON_GPU; GIVE(U->power_limit_mw); }
nvmlReturn_t nvmlDeviceGetPowerManagementLimit(nvmlDevice_t device, unsigned *out) { ON_GPU; GIVE(U->power_limit_mw); }
nvmlReturn_t nvmlDeviceGetPowerManagementDefaultLimit(nvmlDevice_t device, unsigned *out) { ON_GPU; GIVE(U->default_power_limit_mw); }
nvmlReturn_t nvmlDeviceGetFanSpeed(nvmlDevice_t device, unsigned *out) { ON_GPU; GIVE(U->fan_percent); }
nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t device, nvmlComputeMode_t *out) { ON_GPU; GIVE(U->compute_mode); }
nvmlReturn_t nvmlDeviceGetDisplayActive(nvmlDevice_t device, nvmlEnableState_t *out) { ON_GPU; GIVE(NVML_FEATURE_DISABLED); }

nvmlReturn_t nvmlDeviceGetVirtualizationMode(nvmlDevice_t device, nvmlGpuVirtualizationMode_t *out) {
    ON_GPU;
    GIVE(U->vgpu ? NVML_GPU_VIRTUALIZATION_MODE_VGPU : NVML_GPU_VIRTUALIZATION_MODE_NONE);
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *out) {
    ON_GPU;
    *out = (nvmlPciInfo_t){.domain = U->index / 128, .bus = 0x1A + U->index % 128};
    snprintf(out->busId, sizeof out->busId, NVML_DEVICE_PCI_BUS_ID_FMT, out->domain, out->bus, 0);
    return OK;
}

/* Figures */

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *out) {
    ON_UNSPLIT_GPU;
    GIVE(((nvmlUtilization_t){.gpu = U->utilization, .memory = U->utilization / 3}));
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *out) {
    ON_DEVICE;
    int64_t used = used_bytes(U) + U->memory_reserved_bytes, total = U->memory_total_bytes;
    GIVE(((nvmlMemory_t){.total = total, .free = total - used, .used = used}));
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *out) {
    ON_DEVICE;
    REQUIRE(out->version == nvmlMemory_v2, ARGUMENT_VERSION_MISMATCH);
    out->total = U->memory_total_bytes;
    out->reserved = U->memory_reserved_bytes;
    out->used = used_bytes(U);
    out->free = out->total - out->reserved - out->used;
    return OK;
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor, unsigned *out) { ON_GPU; GIVE(U->temperature_c); }
nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t device, nvmlTemperature_t *out) { ON_GPU; out->temperature = U->temperature_c; return OK; }
nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned *out) { ON_GPU; GIVE(U->power_mw); }
nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned *out) { ON_GPU; GIVE(U->clock_mhz); }
nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t device, unsigned long long *out) { ON_GPU; GIVE(U->throttle_bits); }
nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device, unsigned long long *out) { ON_GPU; GIVE(U->throttle_bits); }
nvmlReturn_t nvmlDeviceGetEncoderUtilization(nvmlDevice_t device, unsigned *out, unsigned *period_us) { ON_UNSPLIT_GPU; GIVE(0); }
nvmlReturn_t nvmlDeviceGetDecoderUtilization(nvmlDevice_t device, unsigned *out, unsigned *period_us) { ON_UNSPLIT_GPU; GIVE(0); }

nvmlReturn_t nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t device, unsigned long long *out) {
    ON_GPU;
    GIVE(U->energy_mj + U->power_mw * (now_us() - U->energy_since_us) / 1000000);
}

/* The ring holds the present utilization at 6 Hz, and the latest burst. */
nvmlReturn_t nvmlDeviceGetSamples(nvmlDevice_t device, nvmlSamplingType_t type, unsigned long long since_us,
                                  nvmlValueType_t *value_type, unsigned *count, nvmlSample_t *out) {
    ON_UNSPLIT_GPU;
    REQUIRE(type == NVML_GPU_UTILIZATION_SAMPLES, NOT_SUPPORTED);
    *value_type = NVML_VALUE_TYPE_UNSIGNED_INT;
    if (!out) { *count = RING_SLOTS; return OK; }
    unsigned room = *count;
    *count = 0;
    if (U->burst_us > (int64_t)since_us) out[(*count)++] = (nvmlSample_t){U->burst_us, {.uiVal = U->burst}};
    for (int64_t at = now_us() / RING_PERIOD_US * RING_PERIOD_US; at > (int64_t)since_us && *count < room; at -= RING_PERIOD_US)
        out[(*count)++] = (nvmlSample_t){at, {.uiVal = U->utilization}};
    return *count ? OK : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *out) { ENTER(NULL); GIVE(calloc(1, sizeof **out)); }
nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) { ENTER(NULL); free(sample); return OK; }

nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t device, nvmlGpmSample_t out) {
    ON_GPU;
    REQUIRE(U->gpm && !U->mig, NOT_SUPPORTED);
    GIVE(((struct nvmlGpmSample_st){now_us(), U}));
}

/* Below 0 where the unit lacks the metric. Traffic is the same both ways. */
static int64_t counter(Unit *unit, unsigned id) {
    switch (unit->gpm || id == NVML_GPM_METRIC_GRAPHICS_UTIL ? id : 0) {
    case NVML_GPM_METRIC_GRAPHICS_UTIL: return unit->utilization;
    case NVML_GPM_METRIC_SM_UTIL: return unit->sm_activity;
    case NVML_GPM_METRIC_SM_OCCUPANCY: return unit->sm_occupancy;
    case NVML_GPM_METRIC_ANY_TENSOR_UTIL: return unit->tensor_activity;
    case NVML_GPM_METRIC_DRAM_BW_UTIL: return unit->dram_activity;
    case NVML_GPM_METRIC_PCIE_TX_PER_SEC: case NVML_GPM_METRIC_PCIE_RX_PER_SEC: return unit->pcie_mib_per_s;
    case NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC: case NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC: return unit->nvlink_mib_per_s;
    default: return -1;
    }
}

nvmlReturn_t nvmlGpmMigSampleGet(nvmlDevice_t device, unsigned gpu_instance, nvmlGpmSample_t out) {
    ON_GPU;
    EACH_UNIT(slice) if (parent_of(slice) == U && slice->gpu_instance == gpu_instance) {
        GIVE(((struct nvmlGpmSample_st){now_us(), slice}));
    }
    return NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *get) {
    ENTER(NULL);
    REQUIRE(get->version == NVML_GPM_METRICS_GET_VERSION, ARGUMENT_VERSION_MISMATCH);
    REQUIRE(get->sample1->time_us && get->sample2->time_us - get->sample1->time_us > GPM_LEAST_US, INVALID_ARGUMENT);
    for (unsigned i = 0; i < get->numMetrics; i++) {
        int64_t value = counter(get->sample2->unit, get->metrics[i].metricId);
        get->metrics[i].nvmlReturn = value >= 0 ? OK : NVML_ERROR_NOT_SUPPORTED;
        get->metrics[i].value = value >= 0 ? value : 0;
    }
    return OK;
}

/* Processes */

static nvmlReturn_t list_holders(Unit *asked, int kind, unsigned *count, nvmlProcessInfo_t *out) {
    unsigned room = *count;
    *count = 0;
    EACH_UNIT(unit) if (unit == asked || parent_of(unit) == asked)
        for (Holder *holder = unit->holders; holder < unit->holders + LENGTH(unit->holders); holder++) {
            if (holder->kind != kind || !is_holding(holder) || ++*count > room) continue;
            int64_t bytes = state->process_memory > 0 ? holder->bytes : state->process_memory;
            out[*count - 1] = (nvmlProcessInfo_t){holder->pid + state->pid_offset, bytes, unit->gpu_instance, unit->compute_instance};
        }
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : OK;
}

#define SINCE_510 REQUIRE(driver_major() >= 510, FUNCTION_NOT_FOUND); ON_DEVICE
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v2(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *out) { ON_DEVICE; return list_holders(U, COMPUTE, count, out); }
nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v2(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *out) { ON_DEVICE; return list_holders(U, GRAPHICS, count, out); }
nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v2(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *out) { ON_DEVICE; return list_holders(U, MPS, count, out); }
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *out) { SINCE_510; return list_holders(U, COMPUTE, count, out); }
nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *out) { SINCE_510; return list_holders(U, GRAPHICS, count, out); }
nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *out) { SINCE_510; return list_holders(U, MPS, count, out); }

/* PyTorch asks for these, to name other processes in its out-of-memory error. */
nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned link, nvmlIntNvLinkDeviceType_t *out) { return NVML_ERROR_NOT_SUPPORTED; }
nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, unsigned link, nvmlPciInfo_t *out) { return NVML_ERROR_NOT_SUPPORTED; }
nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *out) { return nvmlSystemGetCudaDriverVersion(out); }
nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *address, nvmlDevice_t *out) {
    unsigned domain, bus;
    REQUIRE(sscanf(address, "%x:%x", &domain, &bus) == 2, INVALID_ARGUMENT);
    return nvmlDeviceGetHandleByIndex_v2(domain * 128 + bus - 0x1A, out);
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_v1_t *out) {
    nvmlProcessInfo_t all[256];
    ON_DEVICE;
    if (*count > LENGTH(all)) *count = LENGTH(all);
    nvmlReturn_t result = list_holders(U, COMPUTE, count, all);
    for (unsigned i = 0; !result && i < *count; i++) out[i] = (nvmlProcessInfo_v1_t){all[i].pid, all[i].usedGpuMemory};
    return result;
}

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device, nvmlProcessUtilizationSample_t *out, unsigned *count, unsigned long long since_us) {
    ON_UNSPLIT_GPU;
    return NVML_ERROR_NOT_FOUND;
}

/* Health */

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type, nvmlEccCounterType_t counter, unsigned long long *out) {
    ON_GPU;
    REQUIRE(type != NVML_MEMORY_ERROR_TYPE_CORRECTED || U->ecc_corrected >= 0, NOT_SUPPORTED);
    GIVE(type == NVML_MEMORY_ERROR_TYPE_CORRECTED ? U->ecc_corrected : U->ecc_uncorrected);
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    ON_UNSPLIT_GPU;
    *corrected = 0;
    *uncorrected = *pending = U->remap_pending;
    *failed = U->remap_failed;
    return OK;
}

/* An entry that fails stays at 0, with an error of its own. */
nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *values) {
    ON_GPU;
    for (nvmlFieldValue_t *field = values; field < values + count; field++) {
        int known = field->fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION && driver_major() >= 565;
        field->nvmlReturn = known ? OK : NVML_ERROR_NOT_SUPPORTED;
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        field->value.uiVal = known ? U->recovery_action : 0;
    }
    return OK;
}

static unsigned long long event_types(void) {
    unsigned long long newer = nvmlEventTypeGpuUnavailableError | nvmlEventTypeGpuRecoveryAction;
    return nvmlEventTypeXidCriticalError | (driver_major() >= 565 ? newer : 0);
}

nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t device, unsigned long long *out) { ON_GPU; GIVE(event_types()); }

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *out) {
    ENTER(NULL);
    *out = calloc(1, sizeof **out);
    (*out)->next = state->xid_count;
    return OK;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) { ENTER(NULL); free(set); return OK; }

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set) {
    ON_GPU;
    REQUIRE(!(types & ~event_types()), NOT_SUPPORTED);
    set->registered[U - state->units] = types;
    set->first[U - state->units] = state->xid_count; /* nothing from before is delivered */
    return OK;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *out, unsigned timeout_ms) {
    ENTER(NULL);
    while (set->next < state->xid_count) {
        Xid *xid = &state->xids[set->next++ % LENGTH(state->xids)];
        if (!(set->registered[xid->unit] & xid->type) || set->next <= set->first[xid->unit]) continue;
        GIVE(((nvmlEventData_t){(nvmlDevice_t)&state->units[xid->unit], xid->type, xid->code, xid->gpu_instance, -1}));
    }
    if (timeout_ms) usleep(timeout_ms * 1000);
    return NVML_ERROR_TIMEOUT;
}

/* Asked only by the monitors that the benchmarks compare with, which would pay for an error each time. */

nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned *out) { ON_GPU; GIVE(1980); }
nvmlReturn_t nvmlDeviceGetPcieThroughput(nvmlDevice_t device, nvmlPcieUtilCounter_t counter, unsigned *out) { ON_GPU; GIVE(0); }
nvmlReturn_t nvmlDeviceGetDisplayMode(nvmlDevice_t device, nvmlEnableState_t *out) { ON_GPU; GIVE(NVML_FEATURE_DISABLED); }
nvmlReturn_t nvmlDeviceGetPersistenceMode(nvmlDevice_t device, nvmlEnableState_t *out) { ON_GPU; GIVE(NVML_FEATURE_ENABLED); }
nvmlReturn_t nvmlDeviceGetPerformanceState(nvmlDevice_t device, nvmlPstates_t *out) { ON_GPU; GIVE(NVML_PSTATE_0); }
nvmlReturn_t nvmlDeviceGetDriverModel(nvmlDevice_t device, nvmlDriverModel_t *out, nvmlDriverModel_t *pending) { ON_GPU; return NVML_ERROR_NOT_SUPPORTED; }
