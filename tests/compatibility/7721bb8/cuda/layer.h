/*
 * layer, exported by tcdsl for CUDA (sm_90). Export it again rather than edit it.
 *
 *     def squash(num(N, M) H) -> (Y) { Y(n, m) = tanh(H(n, m)) }
 *
 *     def layer(num(N, K) X, num(K, M) W, num gain = 2) -> (Y) {
 *       H(n, m) +=! X(n, k) * W(k, m)
 *       S = squash(H)
 *       Y(n, m) = gain * S(n, m)
 *     }
 *
 * Fixed sizes and static scalars: N=6, K=9, M=4.
 *
 * Each argument points at a dense row-major array:
 *     in_X     float32  [6][9]
 *     in_W     float32  [9][4]
 *     in_gain  float32  one value  the formula's default is 2
 *     out_Y    float32  [6][4]
 *
 * The result is TCDSL_OK, which is 0, or one of these, after which the outputs may hold anything:
 *     TCDSL_ERROR_MEMORY   the GPU has no memory for the workspace
 *     TCDSL_ERROR_POINTER  a pointer is NULL or misaligned, or an output overlaps another argument
 *     TCDSL_ERROR_DEVICE   CUDA reported another error, which cudaGetLastError() gives
 *
 * Compile layer.cu with nvcc -arch=sm_90 or a later one. All pointers are to memory of the current GPU.
 */

#ifndef TCDSL_EXPORTED_layer_H
#define TCDSL_EXPORTED_layer_H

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
int layer(const float *in_X, const float *in_W, const float *in_gain, float *out_Y);

/* Only enqueues the work on `stream`, a cudaStream_t. Until that is done it needs `workspace` to itself:
 * this many bytes on the GPU, with any content, aligned to 256 as cudaMalloc's are. For 0 bytes it may be NULL. */
#define layer_WORKSPACE_BYTES 0ull
struct CUstream_st;
int layer_async(
    const float *in_X,
    const float *in_W,
    const float *in_gain,
    float *out_Y,
    void *workspace,
    struct CUstream_st *stream);

/* Waits for `stream`, and gives the status of the last call that used `workspace`. */
int layer_wait(const void *workspace, struct CUstream_st *stream);

#ifdef __cplusplus
}
#endif

#endif
