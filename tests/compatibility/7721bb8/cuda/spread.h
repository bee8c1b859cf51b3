/*
 * spread, exported by tcdsl for CUDA (sm_90). Export it again rather than edit it.
 *
 *     def spread(float(N) X, int(N) P, int(N) D) -> (float(N) H) { H(P(i) / D(i)) += X(i) }
 *
 * Fixed sizes and static scalars: N=3.
 *
 * Each argument points at a dense row-major array:
 *     in_X     float32  [3]
 *     in_P     int32    [3]
 *     in_D     int32    [3]
 *     inout_H  float32  [3]  accumulates onto the values that it holds
 *
 * The result is TCDSL_OK, which is 0, or one of these, after which the outputs may hold anything:
 *     TCDSL_ERROR_BOUNDS    H(P(i) / D(i)) writes outside H
 *     TCDSL_ERROR_DIVISION  P(i) / D(i) divides an integer by zero
 *     TCDSL_ERROR_MEMORY    the GPU has no memory for the workspace
 *     TCDSL_ERROR_POINTER   a pointer is NULL or misaligned, or an output overlaps another argument
 *     TCDSL_ERROR_DEVICE    CUDA reported another error, which cudaGetLastError() gives
 *
 * Compile spread.cu with nvcc -arch=sm_90 or a later one. All pointers are to memory of the current GPU.
 */

#ifndef TCDSL_EXPORTED_spread_H
#define TCDSL_EXPORTED_spread_H

#include <stdbool.h>
#include <stdint.h>

#define TCDSL_OK 0
#define TCDSL_ERROR_BOUNDS 1
#define TCDSL_ERROR_DIVISION 2
#define TCDSL_ERROR_MEMORY 3
#define TCDSL_ERROR_POINTER 4
#define TCDSL_ERROR_THREADS 5
#define TCDSL_ERROR_DEVICE 6

#ifdef __cplusplus
extern "C" {
#endif

/* Allocates a workspace, runs on the default stream, and waits for the result. */
int spread(const float *in_X, const int32_t *in_P, const int32_t *in_D, float *inout_H);

/* Only enqueues the work on `stream`, a cudaStream_t. Until that is done it needs `workspace` to itself:
 * this many bytes on the GPU, with any content, aligned to 256 as cudaMalloc's are. For 0 bytes it may be NULL. */
#define spread_WORKSPACE_BYTES 576ull
struct CUstream_st;
int spread_async(
    const float *in_X,
    const int32_t *in_P,
    const int32_t *in_D,
    float *inout_H,
    void *workspace,
    struct CUstream_st *stream);

/* Waits for `stream`, and gives the status of the last call that used `workspace`. */
int spread_wait(const void *workspace, struct CUstream_st *stream);

#ifdef __cplusplus
}
#endif

#endif
