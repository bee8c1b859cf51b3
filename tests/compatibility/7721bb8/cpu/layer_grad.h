/*
 * layer_grad, exported by tcdsl for x86-64 (x86_64-unknown-linux-gnu). Export it again rather than edit it.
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
 *     TCDSL_ERROR_MEMORY   there is no memory for the scratch space
 *     TCDSL_ERROR_POINTER  a pointer is NULL or misaligned, or an output overlaps another argument
 *     TCDSL_ERROR_THREADS  TCDSL_NUM_THREADS is set, but not to a number from 1 to 1024
 *
 * Link layer_grad.o with -lm -pthread. Any number of threads may call at once. A call uses up to 1 thread, limited
 * by TCDSL_NUM_THREADS, else OMP_NUM_THREADS, else the usable cores, and allocates 256 bytes of scratch memory,
 * plus 0 for each thread.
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

int layer_grad(
    const float *in_X,
    const float *in_W,
    const float *in_gain,
    const float *in_d_Y,
    float *out_d_X,
    float *out_d_W,
    float *out_d_gain);

#ifdef __cplusplus
}
#endif

#endif
