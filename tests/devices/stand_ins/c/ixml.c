#include "cards.h"

typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned pid; unsigned long long used; } Process;

#define F(name) figure(CARD(h), name)
#define GET(name, statements, ...) int nvmlDeviceGet##name(void *h, __VA_ARGS__) ANSWER(CARD(h), statements)

int nvmlInit_v2(void) ANSWER(LIBRARY, )
int nvmlShutdown(void) ANSWER(LIBRARY, )
int nvmlSystemGetDriverVersion(char *out, unsigned n) ANSWER(LIBRARY, snprintf(out, n, "4.2.1"))
int nvmlDeviceGetCount_v2(unsigned *out) ANSWER(LIBRARY, *out = figure(LIBRARY, "count"))
int nvmlDeviceGetHandleByIndex_v2(unsigned card, void **out) ANSWER(card, *out = HANDLE(card))
GET(Name, snprintf(out, n, "Iluvatar BI-V150"), char *out, unsigned n)
GET(UUID, snprintf(out, n, "GPU-" UUID_FORMAT, F("bus")), char *out, unsigned n)
GET(MinorNumber, *out = CARD(h) + 4, unsigned *out)
GET(UtilizationRates, out->gpu = F("load"); out->memory = 9, Utilization *out)
GET(MemoryInfo, out->total = F("total_mib") * MIB; out->used = F("used_mib") * MIB;
    out->free = out->total - out->used, Memory *out)
GET(Temperature, *out = sensor ? 0 : F("celsius"), int sensor, unsigned *out)
GET(PowerUsage, *out = F("watts") * 1000, unsigned *out)
GET(ComputeRunningProcesses, *n = F("pid") != 0; out->pid = F("pid"); out->used = F("held_mib") * MIB,
    unsigned *n, Process *out)
