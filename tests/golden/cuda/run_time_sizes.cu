// rows for sm_80: launch the kernels in order, with 0 bytes of workspace.

namespace rows_helpers {
// Integers wrap, and floats round: no compiler may fuse this with another operation.
__device__ __forceinline__ float add(float a, float b) { return __fadd_rn(a, b); }
__device__ __forceinline__ double add(double a, double b) { return __dadd_rn(a, b); }
template <typename T> __device__ __forceinline__ T add(T a, T b) { return (T)((unsigned long long)a + (unsigned long long)b); }
// Integers wrap, and floats round: no compiler may fuse this with another operation.
__device__ __forceinline__ float mul(float a, float b) { return __fmul_rn(a, b); }
__device__ __forceinline__ double mul(double a, double b) { return __dmul_rn(a, b); }
template <typename T> __device__ __forceinline__ T mul(T a, T b) { return (T)((unsigned long long)a * (unsigned long long)b); }
template <typename T> __device__ __forceinline__ T minimum(T a, T b) { return a < b || a != a ? a : b; }
}

// grid min((N + 7) / 8, 2147483647), block 256
extern "C" __global__ void __launch_bounds__(256, 1) rows_0_S(
    const float *__restrict__ X, float *__restrict__ S, long long N, long long D) {
  using namespace rows_helpers;
  const int block = blockIdx.x;
  const int thread = threadIdx.x;
  const int t = thread % 32;
  const int t2 = thread / 32;
  const long long t3 = t2 * D;
  const bool t4 = t < 1;
  for (long long block_2 = block; block_2 < (N + 7) / 8; block_2 += 2147483647) {
    const long long t5 = t2 + block_2 * 8;
    const bool t6 = t5 < N;
    float total = 0.0f;
    double carry = 0.0;
    const long long t7 = add(t3, mul(mul(block_2, D), (long long)8));
    if (t6) {
      #pragma unroll 1
      for (long long stretch = t; stretch < D; stretch += 16384) {
        #pragma unroll 4
        for (long long d = stretch; d < minimum(D, stretch + 16384); d += 32) {
          total = add(total, X[add(t7, d)]);
        }
        carry = add(carry, (double)total);
        total = 0.0f;
      }
    }
    const float t8 = (float)carry;
    const float other = __shfl_xor_sync(0xffffffff, t8, 1);
    const float t9 = add(t8, other);
    const float other_2 = __shfl_xor_sync(0xffffffff, t9, 2);
    const float t10 = add(t9, other_2);
    const float other_3 = __shfl_xor_sync(0xffffffff, t10, 4);
    const float t11 = add(t10, other_3);
    const float other_4 = __shfl_xor_sync(0xffffffff, t11, 8);
    const float t12 = add(t11, other_4);
    const float other_5 = __shfl_xor_sync(0xffffffff, t12, 16);
    const float t13 = add(t12, other_5);
    if (t4 && t6) {
      S[t5] = t13;
    }
    __syncthreads();
  }
}
