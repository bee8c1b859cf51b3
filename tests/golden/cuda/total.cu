// total for sm_80: launch the kernels in order, with 3072 bytes of workspace.

namespace total_helpers {
template <typename T, int N, int = sizeof(T)> struct alignas(sizeof(T) * N) Pack { T at[N]; };
// Without the words, the compiler takes 16-bit lanes apart and together again whenever they move.
template <typename T, int N> struct alignas(2 * N) Pack<T, N, 2> { union { T at[N]; unsigned words[N / 2]; }; };
// Integers wrap, and floats round: no compiler may fuse this with another operation.
__device__ __forceinline__ float add(float a, float b) { return __fadd_rn(a, b); }
__device__ __forceinline__ double add(double a, double b) { return __dadd_rn(a, b); }
template <typename T> __device__ __forceinline__ T add(T a, T b) { return (T)((unsigned long long)a + (unsigned long long)b); }
}

// grid 763, block 256, S_2 at workspace + 0
extern "C" __global__ void __launch_bounds__(256, 1) total_0_S(
    const float *__restrict__ X, float *__restrict__ S_2) {
  using namespace total_helpers;
  __shared__ __align__(64) float parts[8];
  const int block = blockIdx.x;
  const int thread = threadIdx.x;
  float total = 0.0f;
  #pragma unroll 4
  for (int i = block * 256 + thread; i < 25000000; i += 195328) {
    const Pack<float, 4> X_2 = *(const Pack<float, 4> *)&X[i * 4];
    const float t = add(add(add(add(total, X_2.at[0]), X_2.at[1]), X_2.at[2]), X_2.at[3]);
    total = t;
  }
  const float total_2 = total;
  const float other = __shfl_xor_sync(0xffffffff, total_2, 1);
  const float t2 = add(total_2, other);
  const float other_2 = __shfl_xor_sync(0xffffffff, t2, 2);
  const float t3 = add(t2, other_2);
  const float other_3 = __shfl_xor_sync(0xffffffff, t3, 4);
  const float t4 = add(t3, other_3);
  const float other_4 = __shfl_xor_sync(0xffffffff, t4, 8);
  const float t5 = add(t4, other_4);
  const float other_5 = __shfl_xor_sync(0xffffffff, t5, 16);
  const float t6 = add(t5, other_5);
  const bool t7 = thread < 1;
  const int t8 = thread / 32;
  if (thread % 32 < 1) {
    parts[t8] = t6;
  }
  __syncthreads();
  if (t7) {
    const float t9 = add(add(add(add(add(parts[0], parts[1]), parts[2]), parts[3]), parts[4]), parts[5]);
    S_2[block] = add(add(t9, parts[6]), parts[7]);
  }
}

// grid 1, block 128, S_2 at workspace + 0
extern "C" __global__ void __launch_bounds__(128, 1) total_1_S(
    float *__restrict__ S, const float *__restrict__ S_2) {
  using namespace total_helpers;
  __shared__ __align__(64) float parts_2[4];
  const int thread = threadIdx.x;
  float total = 0.0f;
  #pragma unroll 4
  for (int share = thread; share < 763; share += 128) {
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
    S[0] = add(add(add(parts_2[0], parts_2[1]), parts_2[2]), parts_2[3]);
  }
}
