/* A stand-in for libcudart and cuBLAS, preloaded on top of the simulated libcuda.
 *
 * PyTorch's real allocator and operators run on it, so a model makes its true allocations.
 * No kernel runs and no memory lies behind a device address: whatever is read back from a device is 0.
 * cuDNN is off. NCCL, cuSOLVER, cuSPARSE and cuFFT are the real ones, and fail to start. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Defines a call that ignores its arguments. The assembler name keeps it from clashing with the header's prototype. */
#define SUCCEEDS(name)                    \
    int stub_##name(void) __asm__(#name); \
    int stub_##name(void) { return 0; }

/* Defines a call that writes a handle, distinct from all others, to its first argument. */
#define CREATES_HANDLE(name)                       \
    int stub_##name(void **handle) __asm__(#name); \
    int stub_##name(void **handle) {               \
        *handle = new_handle();                    \
        return 0;                                  \
    }

#pragma GCC visibility push(hidden)

/* Starts the driver, and makes the context of this thread's device if there is none yet. */
CUresult enter_context(void);

/* Keeps a failure for cudaGetLastError. The codes that occur here are the same in the driver and the runtime. */
cudaError_t note_error(int result);

/* A value that is never NULL and never given twice. Nothing lies behind it. */
void *new_handle(void);

#pragma GCC visibility pop
