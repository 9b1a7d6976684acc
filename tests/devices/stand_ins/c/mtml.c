#include "cards.h"

#define F(name) figure(CARD(h), name)
#define CALL(name, statements, ...) int mtml##name(void *h, __VA_ARGS__) ANSWER(CARD(h), statements)

int mtmlLibraryInit(void **out) ANSWER(LIBRARY, *out = HANDLE(99))
int mtmlLibraryShutDown(void *library) ANSWER(LIBRARY, )
int mtmlLibraryCountDevice(void *library, unsigned *out) ANSWER(LIBRARY, *out = figure(LIBRARY, "count"))
int mtmlLibraryInitDeviceByIndex(void *library, unsigned card, void **out) ANSWER(card, *out = HANDLE(card))
CALL(DeviceInitGpu, *out = h, void **out)
CALL(DeviceInitMemory, *out = h, void **out)
CALL(DeviceGetName, snprintf(out, n, "MTT S4000"), char *out, unsigned n)
CALL(DeviceGetUUID, snprintf(out, n, UUID_FORMAT, F("bus")), char *out, unsigned n)
CALL(DeviceGetGpuPath, snprintf(out, n, "/dev/mtgpu.%ld", CARD(h)), char *out, unsigned n)
CALL(DeviceGetPciInfo, snprintf(sbdf, 32, "00000000:%02llx:00.0", F("bus")), char *sbdf)
CALL(DeviceCountGpuCores, *out = 8192, unsigned *out)
CALL(DeviceGetPowerUsage, *out = F("watts") * 1000, unsigned *out)
CALL(GpuGetUtilization, *out = F("load"), unsigned *out)
CALL(GpuGetTemperature, *out = F("celsius"), unsigned *out)
CALL(GpuGetClock, *out = 1750, unsigned *out)
CALL(MemoryGetTotal, *out = F("total_mib") * MIB, uint64_t *out)
CALL(MemoryGetUsed, *out = F("used_mib") * MIB, uint64_t *out)
CALL(MemoryGetEccErrorCounter, *out = uncorrected ? F("errors") : 0, int uncorrected, int span, int place,
     uint64_t *out)
