/* Each device has a range of addresses of its own, above all of the host's. No memory lies behind them. */
#include <stdint.h>

enum { ADDRESS_BITS = 48 };

static inline uint64_t first_address(int ordinal) { return (uint64_t)(ordinal + 1) << ADDRESS_BITS; }

/* The device that an address belongs to, or -1 for the host. */
static inline int ordinal_at(uint64_t address) { return (int)(address >> ADDRESS_BITS) - 1; }
