/*
 * layer_grad, exported by tcdsl for CUDA (sm_90). Export it again rather than edit it.
 *
 *     def layer_grad(num(N, K) X, num(K, M) W, num gain = 2, num(N, M) d_Y)
 *         -> (num(N, K) d_X, num(K, M) d_W, num() d_gain) {
 *       num(N, M) H
 *       H(n, m) +=! X(n, k) * W(k, m) where k in 0:K
 *       num(N, M) S
 *       S(n_1, m_1) = tanh(H(n_1, m_1))
 *       num_float(N, M) d_S
 *       d_S(n, m) = d_Y(n, m) * gain
 *       num_float(N, M) d_H
 *       d_H(n_1, m_1) = d_S(n_1, m_1) * (1 - tanh(H(n_1, m_1)) * tanh(H(n_1, m_1)))
 *       d_X(n, k) +=! d_H(n, m) * W(k, m) where m in 0:M
 *       d_W(k, m) +=! d_H(n, m) * X(n, k) where n in 0:N
 *       d_gain() +=! d_Y(n, m) * S(n, m) where n in 0:N, m in 0:M
 *     }
 *
 * Fixed sizes and static scalars: N=6, K=9, M=4.
 *
 * Each argument points at a dense row-major array:
 *     in_X        float32  [6][9]
 *     in_W        float32  [9][4]
 *     in_gain     float32  one value  the formula's default is 2
 *     in_d_Y      float32  [6][4]
 *     out_d_X     float32  [6][9]
 *     out_d_W     float32  [9][4]
 *     out_d_gain  float32  one value
 *
 * The result is TCDSL_OK, which is 0, or one of these, after which the outputs may hold anything:
 *     TCDSL_ERROR_MEMORY   the GPU has no memory for the workspace
 *     TCDSL_ERROR_POINTER  a pointer is NULL or misaligned, or an output overlaps another argument
 *     TCDSL_ERROR_DEVICE   CUDA reported another error, which cudaGetLastError() gives
 *
 * Compile layer_grad.cu with nvcc -arch=sm_90 or a later one. All pointers are to memory of the current GPU.
 * Unless all are multiples of 16, slower kernels run.
 */

#ifndef TCDSL_EXPORTED_layer_grad_H
#define TCDSL_EXPORTED_layer_grad_H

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
int layer_grad(
    const float *in_X,
    const float *in_W,
    const float *in_gain,
    const float *in_d_Y,
    float *out_d_X,
    float *out_d_W,
    float *out_d_gain);

/* Only enqueues the work on `stream`, a cudaStream_t. Until that is done it needs `workspace` to itself:
 * this many bytes on the GPU, with any content, aligned to 256 as cudaMalloc's are. For 0 bytes it may be NULL. */
#define layer_grad_WORKSPACE_BYTES 256ull
struct CUstream_st;
int layer_grad_async(
    const float *in_X,
    const float *in_W,
    const float *in_gain,
    const float *in_d_Y,
    float *out_d_X,
    float *out_d_W,
    float *out_d_gain,
    void *workspace,
    struct CUstream_st *stream);

/* Waits for `stream`, and gives the status of the last call that used `workspace`. */
int layer_grad_wait(const void *workspace, struct CUstream_st *stream);

#ifdef __cplusplus
}
#endif

#endif
