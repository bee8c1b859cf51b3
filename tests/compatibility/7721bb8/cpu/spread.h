/*
 * spread, exported by tcdsl for x86-64 (x86_64-unknown-linux-gnu). Export it again rather than edit it.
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
 *     TCDSL_ERROR_MEMORY    there is no memory for the scratch space
 *     TCDSL_ERROR_POINTER   a pointer is NULL or misaligned, or an output overlaps another argument
 *     TCDSL_ERROR_THREADS   TCDSL_NUM_THREADS is set, but not to a number from 1 to 1024
 *
 * Link spread.o with -lm -pthread. Any number of threads may call at once. A call uses up to 1 thread, limited by
 * TCDSL_NUM_THREADS, else OMP_NUM_THREADS, else the usable cores, and allocates 128 bytes of scratch memory, plus
 * 0 for each thread.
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

int spread(const float *in_X, const int32_t *in_P, const int32_t *in_D, float *inout_H);

#ifdef __cplusplus
}
#endif

#endif
