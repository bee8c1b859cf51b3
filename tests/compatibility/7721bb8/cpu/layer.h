/*
 * layer, exported by tcdsl for x86-64 (x86_64-unknown-linux-gnu). Export it again rather than edit it.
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
 *     TCDSL_ERROR_MEMORY   there is no memory for the scratch space
 *     TCDSL_ERROR_POINTER  a pointer is NULL or misaligned, or an output overlaps another argument
 *     TCDSL_ERROR_THREADS  TCDSL_NUM_THREADS is set, but not to a number from 1 to 1024
 *
 * Link layer.o with -lm -pthread. Any number of threads may call at once. A call uses up to 1 thread, limited by
 * TCDSL_NUM_THREADS, else OMP_NUM_THREADS, else the usable cores, and allocates 0 bytes of scratch memory, plus 0
 * for each thread.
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

int layer(const float *in_X, const float *in_W, const float *in_gain, float *out_Y);

#ifdef __cplusplus
}
#endif

#endif
