/* The calls of ROCm 7.0 that are used, for the real `amdsmi` binding. The test adds its other symbols. */
#include "cards.h"

enum { XGMI_OFFSET = 184, PCIE_OFFSET = 104 };

typedef struct { uint32_t gfx, umc, mm, reserved[13]; } Activity;
typedef struct { uint32_t total_mib, used_mib, reserved[2]; } Vram;
typedef struct { uint64_t socket; uint32_t current, average; } Power; /* the start of it */
typedef struct { uint64_t correctable, uncorrectable; } Errors;       /* the start of it */

typedef struct { uint32_t busy[8]; char rest[472]; } Partition;
typedef struct { char before[XGMI_OFFSET]; uint64_t xgmi_kib[16]; char between[480 - XGMI_OFFSET - 128]; Partition partitions[8]; char after[32]; } Metrics;
typedef struct { char name[256]; uint32_t pid; uint64_t all; char engines[64]; uint64_t gtt, cpu, vram; } Holder;

#define F(name) figure(CARD(h), name)
#define GET(name, statements, ...) int amdsmi_get_##name(void *h, __VA_ARGS__) ANSWER(CARD(h), statements)
#define NOT_SUPPORTED 2
enum { EDGE, HOTSPOT };

int amdsmi_init(uint64_t flags) ANSWER(LIBRARY, )
int amdsmi_shut_down(void) ANSWER(LIBRARY, )

int amdsmi_get_socket_handles(uint32_t *n, void **out) {
    *n = figure(LIBRARY, "count");
    for (uint32_t card = 0; out && card < *n; card++) out[card] = HANDLE(card);
    return 0;
}

int amdsmi_get_temp_metric(void *h, int sensor, int metric, int64_t *out) {
    if (sensor != HOTSPOT) return NOT_SUPPORTED;
    ANSWER(CARD(h), *out = F("celsius"))
}

/* Each partition has two dies. On hardware, only the first partition of a card has metrics. */
int amdsmi_get_gpu_metrics_info(void *h, Metrics *out) {
    if (!F("has_metrics")) return NOT_SUPPORTED;
    memset(out, 0xFF, sizeof *out);
    if (F("xgmi_kib")) out->xgmi_kib[1] = out->xgmi_kib[9] = F("xgmi_kib"); /* one link, read and written */
    for (int at = 0; at < figure(LIBRARY, "count"); at++) {
        out->partitions[at].busy[0] = figure(at, "die0");
        out->partitions[at].busy[1] = figure(at, "die1");
    }
    ANSWER(CARD(h), )
}

GET(processor_handles, *n = 1; if (out) *out = h, uint32_t *n, void **out)
GET(gpu_device_bdf, *out = F("bus") << 8 | F("function"), uint64_t *out)
GET(gpu_asic_info, strcpy(market_name, "Instinct MI300X"), char *market_name)
GET(gpu_activity, out->gfx = F("load"); out->umc = 5, Activity *out)
GET(gpu_vram_usage, out->total_mib = F("total_mib"); out->used_mib = F("used_mib"), Vram *out)
GET(power_info, out->socket = out->current = F("watts"); out->average = 0xFFFF, Power *out)
GET(clock_info, *clk = 2100, int kind, uint32_t *clk)
GET(energy_count, *ticks = F("energy_ticks"); *microjoules = 15.25, uint64_t *ticks, float *microjoules)
GET(gpu_process_list, *n = F("pid") != 0; out->pid = F("pid"); out->gtt = 7; out->vram = F("held_mib") * MIB,
    uint32_t *n, Holder *out)
GET(pcie_info, *(uint32_t *)(out + PCIE_OFFSET) = F("pcie_megabits") ?: UINT32_MAX, char *out)
GET(gpu_total_ecc_count, out->uncorrectable = F("errors"), Errors *out)
