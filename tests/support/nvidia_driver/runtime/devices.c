/* Devices, their contexts and their limits, which are those of an H100. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

#include "runtime.h"

static const struct cudaDeviceProp H100 = {
    .major = 9,
    .minor = 0,
    .multiProcessorCount = 132,
    .warpSize = 32,
    .maxThreadsPerBlock = 1024,
    .maxThreadsPerMultiProcessor = 2048,
    .maxBlocksPerMultiProcessor = 32,
    .maxThreadsDim = {1024, 1024, 64},
    .maxGridSize = {INT32_MAX, 65535, 65535},
    .regsPerBlock = 65536,
    .regsPerMultiprocessor = 65536,
    .sharedMemPerBlock = 48 << 10,
    .sharedMemPerBlockOptin = 227 << 10,
    .sharedMemPerMultiprocessor = 228 << 10,
    .totalConstMem = 64 << 10,
    .l2CacheSize = 50 << 20,
    .memoryBusWidth = 5120,
    .unifiedAddressing = 1,
};

static __thread int current_device;
static __thread cudaError_t last_error;

cudaError_t note_error(int result) {
    if (result) last_error = result;
    return result;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

static CUresult start_driver(void) {
    static int result = -1;
    if (result < 0) result = cuInit(0);
    return result;
}

CUresult enter_context(void) {
    CUcontext context;
    CUresult result = start_driver();
    if (!result) result = cuDevicePrimaryCtxRetain(&context, current_device);
    if (!result) result = cuCtxSetCurrent(context);
    return result;
}

static CUresult check_ordinal(int ordinal) {
    CUdevice device;
    CUresult result = start_driver();
    if (!result) result = cuDeviceGet(&device, ordinal);
    return result;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 0;
    CUresult result = start_driver();
    if (!result) result = cuDeviceGetCount(count);
    return note_error(result);
}

cudaError_t cudaGetDevice(int *ordinal) {
    *ordinal = current_device;
    return note_error(start_driver());
}

cudaError_t cudaSetDevice(int ordinal) {
    CUresult result = check_ordinal(ordinal);
    if (result) return note_error(result);
    current_device = ordinal;
    return note_error(enter_context());
}

cudaError_t cudaDeviceSynchronize(void) { return note_error(enter_context()); }

cudaError_t cudaDeviceGetPCIBusId(char *address, int size, int ordinal) {
    CUresult result = check_ordinal(ordinal);
    if (!result) result = cuDeviceGetPCIBusId(address, size, ordinal);
    return note_error(result);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int ordinal) {
    char address[16];
    *properties = H100;
    int result = cudaDeviceGetPCIBusId(address, sizeof address, ordinal);
    if (!result) result = cuDeviceGetName(properties->name, sizeof properties->name, ordinal);
    if (!result) result = cuDeviceGetUuid_v2((CUuuid *)&properties->uuid, ordinal);
    if (!result) result = cuDeviceTotalMem(&properties->totalGlobalMem, ordinal);
    if (!result) sscanf(address, "%x:%x", &properties->pciDomainID, &properties->pciBusID);
    return note_error(result);
}

/* What is not listed is a feature that the stand-in lacks. */
static int attribute_value(enum cudaDeviceAttr attribute) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return H100.major;
    case cudaDevAttrComputeCapabilityMinor: return H100.minor;
    case cudaDevAttrMultiProcessorCount: return H100.multiProcessorCount;
    case cudaDevAttrWarpSize: return H100.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return H100.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return H100.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return H100.maxBlocksPerMultiProcessor;
    case cudaDevAttrMaxBlockDimX: return H100.maxThreadsDim[0];
    case cudaDevAttrMaxBlockDimY: return H100.maxThreadsDim[1];
    case cudaDevAttrMaxBlockDimZ: return H100.maxThreadsDim[2];
    case cudaDevAttrMaxGridDimX: return H100.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return H100.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return H100.maxGridSize[2];
    case cudaDevAttrMaxRegistersPerBlock: return H100.regsPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlock: return H100.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return H100.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return H100.sharedMemPerMultiprocessor;
    case cudaDevAttrL2CacheSize: return H100.l2CacheSize;
    case cudaDevAttrClockRate: return 1980000;       /* kHz */
    case cudaDevAttrMemoryClockRate: return 2619000; /* kHz */
    default: return 0;
    }
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int ordinal) {
    *value = attribute_value(attribute);
    return note_error(check_ordinal(ordinal));
}

cudaError_t cudaDeviceCanAccessPeer(int *can_access, int ordinal, int peer) {
    *can_access = 0;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

static CUresult do_nothing(void) { return CUDA_SUCCESS; }

/* PyTorch looks up many calls that it never makes, and fails if one is missing. */
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *found) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (!*function) *function = do_nothing;
    if (found) *found = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}
