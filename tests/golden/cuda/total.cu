// total for sm_80: launch the kernels in order, with 1728 bytes of workspace.

namespace total_helpers {
template <typename T, int N, int = sizeof(T)> struct alignas(sizeof(T) * N) Pack { T at[N]; };
// Without the words, the compiler takes 16-bit lanes apart and together again whenever they move.
template <typename T, int N> struct alignas(2 * N) Pack<T, N, 2> { union { T at[N]; unsigned words[N / 2]; }; };
// Integers wrap, and floats round: no compiler may fuse this with another operation.
__device__ __forceinline__ float add(float a, float b) { return __fadd_rn(a, b); }
__device__ __forceinline__ double add(double a, double b) { return __dadd_rn(a, b); }
template <typename T> __device__ __forceinline__ T add(T a, T b) { return (T)((unsigned long long)a + (unsigned long long)b); }
template <typename T> __device__ __forceinline__ T minimum(T a, T b) { return a < b || a != a ? a : b; }
}

// grid 432, block 256, S_2 at workspace + 0
extern "C" __global__ void __launch_bounds__(256, 1) total_0_S(
    const float *__restrict__ X, float *__restrict__ S_2) {
  using namespace total_helpers;
  __shared__ __align__(64) float parts[8];
  const int block = blockIdx.x;
  const int thread = threadIdx.x;
  float total = 0.0f;
  double carry = 0.0;
  #pragma unroll 1
  for (int stretch = block * 256 + thread; stretch < 25000000; stretch += 14155776) {
    #pragma unroll 4
    for (int i = stretch; i < minimum(25000000, stretch + 14155776); i += 110592) {
      const Pack<float, 4> X_2 = *(const Pack<float, 4> *)&X[i * 4];
      const float t = add(add(add(add(total, X_2.at[0]), X_2.at[1]), X_2.at[2]), X_2.at[3]);
      total = t;
    }
    carry = add(carry, (double)total);
    total = 0.0f;
  }
  const float t2 = (float)carry;
  const float other = __shfl_xor_sync(0xffffffff, t2, 1);
  const float t3 = add(t2, other);
  const float other_2 = __shfl_xor_sync(0xffffffff, t3, 2);
  const float t4 = add(t3, other_2);
  const float other_3 = __shfl_xor_sync(0xffffffff, t4, 4);
  const float t5 = add(t4, other_3);
  const float other_4 = __shfl_xor_sync(0xffffffff, t5, 8);
  const float t6 = add(t5, other_4);
  const float other_5 = __shfl_xor_sync(0xffffffff, t6, 16);
  const float t7 = add(t6, other_5);
  const bool t8 = thread < 1;
  const int t9 = thread / 32;
  if (thread % 32 < 1) {
    parts[t9] = t7;
  }
  __syncthreads();
  if (t8) {
    const float t10 = add(add(add(add(add(parts[0], parts[1]), parts[2]), parts[3]), parts[4]), parts[5]);
    S_2[block] = add(add(t10, parts[6]), parts[7]);
  }
}

// grid 1, block 64, S_2 at workspace + 0
extern "C" __global__ void __launch_bounds__(64, 1) total_1_S(
    float *__restrict__ S, const float *__restrict__ S_2) {
  using namespace total_helpers;
  __shared__ __align__(64) float parts_2[2];
  const int thread = threadIdx.x;
  float total = 0.0f;
  #pragma unroll 4
  for (int share = thread; share < 432; share += 64) {
    total = add(total, S_2[share]);
  }
  const float total_2 = total;
  const float other = __shfl_xor_sync(0xffffffff, total_2, 1);
  const float t = add(total_2, other);
  const float other_2 = __shfl_xor_sync(0xffffffff, t, 2);
  const float t2 = add(t, other_2);
  const float other_3 = __shfl_xor_sync(0xffffffff, t2, 4);
  const float t3 = add(t2, other_3);
  const float other_4 = __shfl_xor_sync(0xffffffff, t3, 8);
  const float t4 = add(t3, other_4);
  const float other_5 = __shfl_xor_sync(0xffffffff, t4, 16);
  const float t5 = add(t4, other_5);
  const bool t6 = thread < 1;
  const int t7 = thread / 32;
  if (thread % 32 < 1) {
    parts_2[t7] = t5;
  }
  __syncthreads();
  if (t6) {
    S[0] = add(parts_2[0], parts_2[1]);
  }
}
