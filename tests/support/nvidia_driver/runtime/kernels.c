/* Kernels and cuBLAS: every launch succeeds and computes nothing. */
#include <stdbool.h>

#include "runtime.h"

void *new_handle(void) {
    static uintptr_t handle_count;
    return (void *)__atomic_add_fetch(&handle_count, 1, __ATOMIC_RELAXED);
}

CREATES_HANDLE(__cudaGetKernel)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(cudaFuncSetAttribute)

/* Defines a launch. It gives its thread a context, as PyTorch expects in the threads of autograd. */
#define LAUNCHES(name)                    \
    int stub_##name(void) __asm__(#name); \
    int stub_##name(void) { return note_error(enter_context()); }

LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)

/* Launch code divides by these figures, and picks its algorithm by the version. */
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *block_count, const void *kernel, int block_size,
                                                                   size_t shared_bytes, unsigned flags) {
    *block_count = 2;
    return cudaSuccess;
}

/* cuDNN cannot start without a real driver. These take the place of at::Context's getters, so that a suite need not
 * turn it off itself. Convolutions and attention then use PyTorch's own kernels, with their workspaces. */
bool is_cudnn_enabled(void) __asm__("_ZNK2at7Context16userEnabledCuDNNEv");
bool is_cudnn_enabled(void) { return false; }
bool is_cudnn_attention_enabled(void) __asm__("_ZNK2at7Context19userEnabledCuDNNSDPEv");
bool is_cudnn_attention_enabled(void) { return false; }

/* The letters are cuBLAS's for real and complex numbers, in single and double precision. */
#define SUCCEEDS_FOR_EACH_TYPE(routine) \
    SUCCEEDS(cublasS##routine)          \
    SUCCEEDS(cublasD##routine)          \
    SUCCEEDS(cublasC##routine)          \
    SUCCEEDS(cublasZ##routine)

CREATES_HANDLE(cublasCreate_v2)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetSmCountTarget)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)

int cublasGetMathMode(void *handle, int *mode) {
    *mode = 0;
    return 0;
}

int cublasGetPointerMode_v2(void *handle, int *mode) {
    *mode = 0;
    return 0;
}

SUCCEEDS_FOR_EACH_TYPE(gemm_v2)
SUCCEEDS_FOR_EACH_TYPE(gemmStridedBatched)
SUCCEEDS_FOR_EACH_TYPE(gemv_v2)
SUCCEEDS_FOR_EACH_TYPE(trsm_v2)
SUCCEEDS_FOR_EACH_TYPE(trsmBatched)
SUCCEEDS(cublasDdot_v2)
SUCCEEDS(cublasDotEx)
SUCCEEDS(cublasGemmEx)
SUCCEEDS(cublasGemmStridedBatchedEx)
SUCCEEDS(cublasSdot_v2)
SUCCEEDS(cublasSgemmEx)

CREATES_HANDLE(cublasLtMatmulDescCreate)
CREATES_HANDLE(cublasLtMatmulPreferenceCreate)
CREATES_HANDLE(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasLtMatmul)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)

/* The layout of cublasLtMatmulHeuristicResult_t. */
typedef struct {
    uint64_t algorithm[8];
    size_t workspace_bytes;
    int status;
    float wave_count;
    int reserved[4];
} Heuristic;

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted_count, Heuristic *heuristics, int *found_count) {
    heuristics[0] = (Heuristic){0};
    *found_count = 1;
    return 0;
}
