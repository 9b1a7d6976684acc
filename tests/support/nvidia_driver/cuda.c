/* libcuda.so.1: enumeration under CUDA_VISIBLE_DEVICES, and enough of a context to run a workload on. */
#include <pthread.h>
#include <sys/file.h>

#include "addresses.h"
#include "core.h"

typedef int CUresult;
enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, DEVICE_UNAVAILABLE = 46, NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201 };
enum { EXCLUSIVE_PROCESS = 3 }; /* a compute mode, as NVML numbers them */
typedef struct { Unit *unit; Holder *holder; } Context;
typedef struct Allocation { uint64_t pointer, bytes; Holder *holder; struct Allocation *next; } Allocation;

static Unit *visible[MAX_UNITS];
static int visible_count;
static Context contexts[MAX_UNITS];
static __thread Context *context;
static Allocation *allocations;
static pthread_mutex_t allocations_lock = PTHREAD_MUTEX_INITIALIZER; /* autograd has a thread for each device */

static int is_listed(Unit **list, int count, Unit *unit) {
    for (int i = 0; i < count; i++)
        if (list[i] == unit || (unit->parent >= 0 && list[i]->parent == unit->parent && list[i]->gpu_instance == unit->gpu_instance))
            return 1;
    return 0;
}

static int by_cuda_order(const void *left, const void *right) {
    Unit *a = *(Unit **)left, *b = *(Unit **)right;
    Unit *card_a = parent_of(a) ?: a, *card_b = parent_of(b) ?: b;
    int by_bus = !strcmp(getenv("CUDA_DEVICE_ORDER") ?: "", "PCI_BUS_ID");
    return (by_bus ? 0 : card_b->speed - card_a->speed) ?: card_a->index - card_b->index ?: a->index - b->index;
}

static Unit *resolve(const char *entry, Unit **all, int count) {
    if (*entry >= '0' && *entry <= '9') return atoi(entry) < count ? all[atoi(entry)] : NULL;
    Unit *found = NULL;
    EACH_UNIT(unit) if (unit->cuda_visible && !unit->mig && !strncmp(unit->uuid, entry, strlen(entry))) {
        if (found) return NULL;
        found = unit;
    }
    return found;
}

CUresult cuInit(unsigned flags) {
    ENTER(NULL);
    /* An MPS daemon starts a server, which makes a context, for any process that comes this far. */
    char control[4096];
    snprintf(control, sizeof control, "%s/control", getenv("CUDA_MPS_PIPE_DIRECTORY") ?: "/tmp/nvidia-mps");
    state->mps_servers += !access(control, F_OK);
    Unit *all[MAX_UNITS];
    int count = 0;
    EACH_UNIT(unit) if (unit->cuda_visible && !unit->mig && !is_listed(all, count, unit)) all[count++] = unit;
    qsort(all, count, sizeof *all, by_cuda_order);
    const char *mask = getenv("CUDA_VISIBLE_DEVICES");
    visible_count = mask ? 0 : count;
    memcpy(visible, all, count * sizeof *all);
    for (char *entry = strtok(strdup(mask ?: ""), ","); entry; entry = strtok(NULL, ",")) {
        Unit *unit = resolve(entry, all, count);
        if (!unit) break;
        if (is_listed(visible, visible_count, unit)) return INVALID_DEVICE;
        visible[visible_count++] = unit;
    }
    return visible_count ? OK : NO_DEVICE;
}

CUresult cuDeviceGetCount(int *count) { ENTER(NULL); *count = visible_count; return OK; }
CUresult cuDeviceGet(int *device, int ordinal) { ENTER(NULL); *device = ordinal; return ordinal < visible_count ? OK : INVALID_DEVICE; }

CUresult cuDeviceGetName(char *name, int size, int device) { ENTER(NULL); snprintf(name, size, "%s", visible[device]->name); return OK; }

CUresult cuDeviceGetUuid_v2(unsigned char *bytes, int device) {
    ENTER(NULL);
    const char *text = visible[device]->uuid + strlen(visible[device]->uuid) - 36;
    for (int i = 0; i < 16; i++, text += 2) {
        text += *text == '-';
        sscanf(text, "%2hhx", &bytes[i]);
    }
    return OK;
}

static int64_t capacity_bytes(Unit *unit) { return unit->memory_total_bytes - unit->memory_reserved_bytes; }

static int has_holder(Unit *unit) {
    for (int i = 0; i < LENGTH(unit->holders); i++)
        if (is_holding(&unit->holders[i])) return 1;
    return 0;
}

/* Under the lock that the tests take too, since several processes may ask at once. */
static CUresult take(Unit *unit, Holder **holder, uint64_t bytes) {
    int lock = open(getenv("SIMULATED_NVIDIA_STATE"), O_RDONLY);
    flock(lock, LOCK_EX);
    if (!*holder && unit->compute_mode == EXCLUSIVE_PROCESS && has_holder(unit)) {
        close(lock);
        return DEVICE_UNAVAILABLE;
    }
    int fits = bytes <= capacity_bytes(unit) - used_bytes(unit);
    if (fits && !*holder) {
        for (*holder = unit->holders; is_holding(*holder); ++*holder) {}
        **holder = (Holder){.pid = getpid(), .kind = COMPUTE, .mortal = 1};
    }
    if (fits) __atomic_fetch_add(&(*holder)->bytes, bytes, __ATOMIC_RELAXED);
    close(lock);
    return fits ? OK : OUT_OF_MEMORY;
}

/* Every feature that is asked for in this way, such as handles for other hosts, is absent. */
CUresult cuDeviceGetAttribute(int *value, int attribute, int device) { ENTER(NULL); *value = 0; return OK; }

CUresult cuDeviceTotalMem_v2(size_t *bytes, int device) { ENTER(NULL); *bytes = capacity_bytes(visible[device]); return OK; }

CUresult cuDeviceGetPCIBusId(char *out, int size, int device) {
    ENTER(NULL);
    int index = (parent_of(visible[device]) ?: visible[device])->index;
    snprintf(out, size, "%04x:%02x:00.0", index / 128, 0x1A + index % 128);
    return OK;
}

CUresult cuDevicePrimaryCtxRetain(Context **out, int device) {
    ENTER(NULL);
    if (device >= visible_count) return INVALID_DEVICE;
    *out = &contexts[device];
    (*out)->unit = visible[device];
    return (*out)->holder ? OK : take(visible[device], &(*out)->holder, state->context_bytes);
}

CUresult cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    ENTER(NULL);
    *flags = 0;
    *active = contexts[device].holder != NULL;
    return OK;
}

CUresult cuMemGetInfo_v2(size_t *free, size_t *total) {
    ENTER(NULL);
    *total = capacity_bytes(context->unit);
    *free = *total - used_bytes(context->unit);
    return OK;
}

static uint64_t reserve_addresses(size_t bytes) {
    enum { PAGE_BYTES = 2 << 20 };
    static uint64_t next_offset;
    uint64_t offset = __atomic_fetch_add(&next_offset, (bytes / PAGE_BYTES + 1) * PAGE_BYTES, __ATOMIC_RELAXED);
    return first_address(context - contexts) + offset;
}

CUresult cuMemAlloc_v2(uint64_t *pointer, size_t bytes) {
    ENTER(NULL);
    if (!context) return INVALID_CONTEXT;
    if (take(context->unit, &context->holder, bytes)) return OUT_OF_MEMORY;
    *pointer = reserve_addresses(bytes);
    Allocation *allocation = malloc(sizeof *allocation);
    pthread_mutex_lock(&allocations_lock);
    *allocation = (Allocation){*pointer, bytes, context->holder, allocations};
    allocations = allocation;
    pthread_mutex_unlock(&allocations_lock);
    return OK;
}

CUresult cuMemFree_v2(uint64_t pointer) {
    ENTER(NULL);
    pthread_mutex_lock(&allocations_lock);
    Allocation **link = &allocations;
    while (*link && (*link)->pointer != pointer) link = &(*link)->next;
    Allocation *allocation = *link;
    if (allocation) *link = allocation->next;
    pthread_mutex_unlock(&allocations_lock);
    if (!allocation) return INVALID_VALUE;
    __atomic_fetch_sub(&allocation->holder->bytes, allocation->bytes, __ATOMIC_RELAXED);
    free(allocation);
    return OK;
}

/* For PyTorch's expandable segments, which take addresses and memory apart. Mapping one to the other is a no-op. */
CUresult cuMemAddressReserve(uint64_t *pointer, size_t bytes, ...) {
    ENTER(NULL);
    *pointer = reserve_addresses(bytes);
    return OK;
}

/* It names its device itself, and so can be a process's first allocation. */
typedef struct { int type, handle_types, location_type, device; } AllocationProperties;
CUresult cuMemCreate(uint64_t *handle, size_t bytes, const AllocationProperties *properties, ...) {
    ENTER(NULL);
    CUresult error = context ? OK : cuDevicePrimaryCtxRetain(&context, properties->device);
    return error ? error : cuMemAlloc_v2(handle, bytes);
}

CUresult cuMemRelease(uint64_t handle) { ENTER(NULL); return cuMemFree_v2(handle); }

CUresult cuCtxGetCurrent(Context **out) { ENTER(NULL); *out = context; return OK; }
CUresult cuCtxSetCurrent(Context *given) { ENTER(NULL); context = given; return OK; }
CUresult cuCtxSynchronize(void) { ENTER(NULL); return OK; }
CUresult cuModuleLoadData(void **module, const char *ptx) { ENTER(NULL); *module = strdup(ptx); return context ? OK : INVALID_CONTEXT; }

CUresult cuModuleGetFunction(void **function, const char *module, const char *name) {
    enum { NOT_FOUND = 500 };
    ENTER(NULL);
    int is_binary = !strncmp(module, "\177ELF", 4); /* as from NVRTC; only PTX is searched */
    *function = is_binary ? (void *)module : strstr(module, name);
    return *function ? OK : NOT_FOUND;
}

CUresult cuLaunchKernel(void *function, ...) { ENTER(NULL); return context ? OK : INVALID_CONTEXT; }

/* NVRTC asks for the driver's private calls, for its cache, and does without them if refused. */
CUresult cuGetExportTable(const void **table, const void *id) { ENTER(NULL); *table = NULL; return INVALID_VALUE; }
