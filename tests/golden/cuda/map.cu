// scale for sm_80: launch the kernels in order, with 0 bytes of workspace.

#include <cuda_fp16.h>

namespace scale_helpers {
template <typename T, int N, int = sizeof(T)> struct alignas(sizeof(T) * N) Pack { T at[N]; };
// Without the words, the compiler takes 16-bit lanes apart and together again whenever they move.
template <typename T, int N> struct alignas(2 * N) Pack<T, N, 2> { union { T at[N]; unsigned words[N / 2]; }; };
// Integers wrap, and floats round: no compiler may fuse this with another operation.
__device__ __forceinline__ float add(float a, float b) { return __fadd_rn(a, b); }
__device__ __forceinline__ double add(double a, double b) { return __dadd_rn(a, b); }
template <typename T> __device__ __forceinline__ T add(T a, T b) { return (T)((unsigned long long)a + (unsigned long long)b); }
// Integers wrap, and floats round: no compiler may fuse this with another operation.
__device__ __forceinline__ float mul(float a, float b) { return __fmul_rn(a, b); }
__device__ __forceinline__ double mul(double a, double b) { return __dmul_rn(a, b); }
template <typename T> __device__ __forceinline__ T mul(T a, T b) { return (T)((unsigned long long)a * (unsigned long long)b); }
template <typename T> __device__ __forceinline__ T maximum(T a, T b) { return a > b || a != a ? a : b; }
}

// grid 512, block 256
extern "C" __global__ void __launch_bounds__(256, 1) scale_0_Y(
    const __half *__restrict__ X, const float *__restrict__ a, __half *__restrict__ Y) {
  using namespace scale_helpers;
  const int block = blockIdx.x;
  const int thread = threadIdx.x;
  const float a_2 = a[0];
  const int t = block * 2048 + thread * 8;
  const Pack<__half, 8> X_2 = *(const Pack<__half, 8> *)&X[t];
  const Pack<__half, 8> t2 = Pack<__half, 8>{{
      __float2half(maximum(add(mul(a_2, __half2float(X_2.at[0])), 1.0f), 0.0f)),
      __float2half(maximum(add(mul(a_2, __half2float(X_2.at[1])), 1.0f), 0.0f)),
      __float2half(maximum(add(mul(a_2, __half2float(X_2.at[2])), 1.0f), 0.0f)),
      __float2half(maximum(add(mul(a_2, __half2float(X_2.at[3])), 1.0f), 0.0f)),
      __float2half(maximum(add(mul(a_2, __half2float(X_2.at[4])), 1.0f), 0.0f)),
      __float2half(maximum(add(mul(a_2, __half2float(X_2.at[5])), 1.0f), 0.0f)),
      __float2half(maximum(add(mul(a_2, __half2float(X_2.at[6])), 1.0f), 0.0f)),
      __float2half(maximum(add(mul(a_2, __half2float(X_2.at[7])), 1.0f), 0.0f))}};
  *(Pack<__half, 8> *)&Y[t] = t2;
}
