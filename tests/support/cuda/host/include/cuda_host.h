// What a CUDA compiler predefines, for g++. It includes no system header, as NVRTC has none.
#pragma once
#include "../hooks.h"

#define __global__
#define __host__
#define __constant__ const
#define __noinline__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
// The thread sanitizer does not see a struct that goes from or to memory in a call, so calls are inlined.
#define __device__ __attribute__((always_inline))
#define SIM_INLINE __attribute__((always_inline)) inline
// g++ asks the runtime for the address of a thread-local at each use, so the runtime decides where each lies.
#define __shared__ thread_local
#define __builtin_assume(condition) ((condition) ? (void)0 : __builtin_unreachable())

typedef unsigned long size_t;
extern "C" const sim::Index threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

#define SIM_VECTORS(name, T)                                                          \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                \
    struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; };     \
    SIM_INLINE name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
    SIM_INLINE name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
SIM_VECTORS(char, signed char) SIM_VECTORS(uchar, unsigned char)
SIM_VECTORS(short, short) SIM_VECTORS(ushort, unsigned short)
SIM_VECTORS(int, int) SIM_VECTORS(uint, unsigned)
SIM_VECTORS(longlong, long long) SIM_VECTORS(ulonglong, unsigned long long)
SIM_VECTORS(float, float) SIM_VECTORS(double, double)

#define memcpy sim_memcpy
template <class T> SIM_INLINE T __ldg(const T* address) { return *address; }
#define __cvta_generic_to_shared sim_shared_address
#define __cvta_generic_to_global (unsigned long)
SIM_INLINE void __trap() { sim_trap(); }

// Barriers and warp functions.
SIM_INLINE void __syncthreads() { sim_barrier(0); }
SIM_INLINE int __syncthreads_count(int vote) { return sim_barrier(vote); }
SIM_INLINE int __syncthreads_or(int vote) { return sim_barrier(vote) != 0; }
SIM_INLINE int __syncthreads_and(int vote) { return sim_barrier(!vote) == 0; }
SIM_INLINE void __syncwarp(unsigned mask = ~0u) { sim_warp_barrier(mask); }
SIM_INLINE unsigned __ballot_sync(unsigned mask, int vote) { return sim_ballot(mask, vote); }
SIM_INLINE int __any_sync(unsigned mask, int vote) { return sim_ballot(mask, vote) != 0; }
SIM_INLINE int __all_sync(unsigned mask, int vote) { return sim_ballot(mask, !vote) == 0; }
SIM_INLINE void __threadfence() {}  // It orders nothing here: what relies on it is reported as a race.

#define SIM_SHUFFLE(name, mode, T)                                          \
    SIM_INLINE T name(unsigned mask, T value, int lane, int width = 32) {   \
        sim_shuffle(mask, &value, sizeof value, mode, lane, width);         \
        return value;                                                       \
    }
#define SIM_SHUFFLES(T)                                                                   \
    SIM_SHUFFLE(__shfl_sync, sim::PICK, T) SIM_SHUFFLE(__shfl_up_sync, sim::UP, T)        \
    SIM_SHUFFLE(__shfl_down_sync, sim::DOWN, T) SIM_SHUFFLE(__shfl_xor_sync, sim::XOR, T)
SIM_SHUFFLES(int) SIM_SHUFFLES(unsigned) SIM_SHUFFLES(long) SIM_SHUFFLES(unsigned long)
SIM_SHUFFLES(long long) SIM_SHUFFLES(unsigned long long) SIM_SHUFFLES(float) SIM_SHUFFLES(double)

// Atomics, for the types that CUDA has them for. Fibers are never preempted, so only the checker needs telling.
#define SIM_ATOMIC(name, T, result, ...)                          \
    SIM_INLINE T name(T* address, ##__VA_ARGS__, T value) {       \
        T old;                                                    \
        sim_atomic_begin(address, &old, sizeof old);              \
        T updated = result;                                       \
        sim_atomic_end(address, &updated, sizeof updated);        \
        return old;                                               \
    }
#define SIM_ORDER_ATOMICS(T)                                                                                  \
    SIM_ATOMIC(atomicMin, T, value < old ? value : old) SIM_ATOMIC(atomicMax, T, value > old ? value : old)   \
    SIM_ATOMIC(atomicAnd, T, old & value) SIM_ATOMIC(atomicOr, T, old | value) SIM_ATOMIC(atomicXor, T, old ^ value)
#define SIM_INTEGER_ATOMICS(T)                                                                   \
    SIM_ORDER_ATOMICS(T) SIM_ATOMIC(atomicAdd, T, (T)((unsigned long long)old + value))          \
    SIM_ATOMIC(atomicExch, T, value) SIM_ATOMIC(atomicCAS, T, old == expected ? value : old, T expected)
SIM_INTEGER_ATOMICS(int) SIM_INTEGER_ATOMICS(unsigned) SIM_INTEGER_ATOMICS(unsigned long long)
SIM_ORDER_ATOMICS(long long)
SIM_ATOMIC(atomicCAS, unsigned short, old == expected ? value : old, unsigned short expected)
SIM_ATOMIC(atomicSub, int, int((unsigned)old - value)) SIM_ATOMIC(atomicSub, unsigned, old - value)
SIM_ATOMIC(atomicAdd, float, old + value) SIM_ATOMIC(atomicAdd, double, old + value)
SIM_ATOMIC(atomicExch, float, value)

#include "cuda_host_math.h"
