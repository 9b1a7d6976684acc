/* Both APIs. Card ids are sparse: each chip is alone on card 10 * its logical id + 5. */
#include "cards.h"

typedef struct { char type[32], name[32], version[32]; unsigned cores; } Chip;
typedef struct { Chip chip; char npu_name[32]; } ChipV2;
typedef struct { unsigned long long total; unsigned mhz; unsigned long long used; int temp; unsigned rate; } Hbm;
typedef struct { unsigned long long total, available; char rest[96]; } Ddr;
typedef struct { unsigned ids[4]; int domain; unsigned bus, device, function; char spare[32]; } Pcie;
typedef struct { unsigned char octets[16]; unsigned family; } Address;
typedef struct { int count; char names[8][16]; } Netdevs;
typedef struct { int pid; unsigned long used; } Process;

#define UNSUPPORTED -8255
#define F(name) figure(id, name)
#define V1(name, statements, ...) \
    int dcmi_get_device_##name(int card, int chip, __VA_ARGS__) { int id = card / 10; ANSWER(id, statements) }
#define V2(name, statements, ...) int dcmiv2_get_device_##name(int id, __VA_ARGS__) ANSWER(id, statements)
#define RENAMED(old, new, statements, ...) V1(old, statements, __VA_ARGS__) V2(new, statements, __VA_ARGS__)
#define BOTH(name, statements, ...) RENAMED(name, name, statements, __VA_ARGS__)

static void list(int *n, int *ids, int step, int first) {
    *n = figure(LIBRARY, "count");
    for (int id = 0; id < *n; id++) ids[id] = id * step + first;
}

static int has_address(const char *name, unsigned length) { return length == 5 && !strcmp(name, "bond1"); }

int dcmi_init(void) ANSWER(LIBRARY, )
int dcmiv2_init(void) ANSWER(LIBRARY, )
int dcmi_get_card_list(int *n, int *ids, int room) ANSWER(LIBRARY, list(n, ids, 10, 5))
int dcmiv2_get_device_list(int *ids, int *n, int room) ANSWER(LIBRARY, list(n, ids, 1, 0))
int dcmi_get_device_id_in_card(int card, int *n, int *mcu, int *cpu) ANSWER(card / 10, *n = 1; *mcu = 1; *cpu = -1)
int dcmi_get_device_logic_id(int *out, int card, int chip) ANSWER(card / 10, *out = card / 10)
int dcmi_get_device_phyid_from_logicid(unsigned id, unsigned *out) ANSWER(id, *out = F("number"))
int dcmiv2_get_chip_phy_id_by_dev_id(int id, unsigned *out) ANSWER(id, *out = F("number"))
int dcmiv2_get_netdev_ip(int id, const char *name, unsigned length, Address *ip, Address *mask)
    ANSWER(id, if (has_address(name, length)) { memcpy(ip->octets, "\xc6\x33\x64\x09", 4); memset(mask->octets, 255, 2); })
int dcmiv2_get_netdev_gateway(int id, const char *name, unsigned length, Address *out)
    ANSWER(id, if (has_address(name, length)) memcpy(out->octets, "\xc6\x33\x64\x01", 4))
int dcmi_mcu_get_power_info(int card, int *out) ANSWER(card / 10, *out = 425)
V1(chip_info, strcpy(out->name, F("is_virtual") ? "910B3vir05" : "910B3"); out->cores = 20, Chip *out)
V2(chip_info, memset(out, 0, sizeof *out); strcpy(out->chip.name, "Ascend950PR"), ChipV2 *out)
V1(utilization_rate, *out = kind == 2 ? F("load") : 1, int kind, unsigned *out)
V2(utilization_rate, *out = kind == 13 ? F("load") : 1, int kind, unsigned *out)
V1(memory_info_v3, memset(out, 0, sizeof *out); out->total = 21000; out->available = 20000, Ddr *out)
V1(ip, memcpy(ip->octets, "\xc0\x00\x02\x07", 4); memset(mask->octets, 255, 3), int kind, int port, Address *ip,
   Address *mask)
V1(gateway, memcpy(out->octets, "\xc0\x00\x02\x01", 4), int kind, int port, Address *out)
BOTH(hbm_info, out->total = F("total_mib"); out->mhz = 1600; out->used = F("used_mib"); out->rate = 9, Hbm *out)
BOTH(temperature, *out = F("celsius"), int *out)
BOTH(power_info, *out = F("watts") * 10, int *out)
BOTH(health, *out = F("health"), unsigned *out)
V1(die_v2, out[4] = F("bus"), int kind, unsigned *out)
V2(die_id, if (kind != 2) return UNSUPPORTED; out[4] = F("bus"), int kind, unsigned *out)
V2(netdev_list_info, out->count = 2; strcpy(out->names[0], "eth0"); strcpy(out->names[1], "bond1"), Netdevs *out)
RENAMED(pcie_info_v2, pcie_info, memset(out, 0, sizeof *out); out->bus = F("bus"), Pcie *out)
RENAMED(resource_info, proc_mem_info, *n = F("pid") != 0; out->pid = F("pid"); out->used = F("held_mib") * MIB,
        Process *out, int *n)
