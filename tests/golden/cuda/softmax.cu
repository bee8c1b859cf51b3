// softmax for sm_80: launch the kernels in order, with 0 bytes of workspace.

namespace softmax_helpers {
template <typename T, int N, int = sizeof(T)> struct alignas(sizeof(T) * N) Pack { T at[N]; };
// Without the words, the compiler takes 16-bit lanes apart and together again whenever they move.
template <typename T, int N> struct alignas(2 * N) Pack<T, N, 2> { union { T at[N]; unsigned words[N / 2]; }; };
// Integers wrap, and floats round: no compiler may fuse this with another operation.
__device__ __forceinline__ float add(float a, float b) { return __fadd_rn(a, b); }
__device__ __forceinline__ double add(double a, double b) { return __dadd_rn(a, b); }
template <typename T> __device__ __forceinline__ T add(T a, T b) { return (T)((unsigned long long)a + (unsigned long long)b); }
// Integers wrap, and floats round: no compiler may fuse this with another operation.
__device__ __forceinline__ float sub(float a, float b) { return __fsub_rn(a, b); }
__device__ __forceinline__ double sub(double a, double b) { return __dsub_rn(a, b); }
template <typename T> __device__ __forceinline__ T sub(T a, T b) { return (T)((unsigned long long)a - (unsigned long long)b); }
template <typename T> __device__ __forceinline__ T maximum(T a, T b) { return a > b || a != a ? a : b; }
}

// grid 4096, block 128, 144 bytes of dynamic shared memory
extern "C" __global__ void __launch_bounds__(128, 1) softmax_0_top_sum_Y(
    const float *__restrict__ X, float *__restrict__ Y) {
  using namespace softmax_helpers;
  extern __shared__ __align__(128) unsigned char shared_memory[];
  float *const parts = (float *)(shared_memory + 128);
  float *const top = (float *)(shared_memory + 0);
  float *const parts_2 = (float *)(shared_memory + 128);
  float *const sum = (float *)(shared_memory + 64);
  const int block = blockIdx.x;
  const int thread = threadIdx.x;
  const int t = block * 1024;
  const bool t2 = thread < 1;
  const int t3 = thread / 32;
  const bool t4 = thread % 32 < 1;
  float total = -__int_as_float(0x7f800000);
  #pragma unroll 4
  for (int d = thread; d < 256; d += 128) {
    const Pack<float, 4> X_2 = *(const Pack<float, 4> *)&X[t + d * 4];
    const float t5 = maximum(maximum(maximum(maximum(total, X_2.at[0]), X_2.at[1]), X_2.at[2]), X_2.at[3]);
    total = t5;
  }
  const float total_2 = total;
  const float other = __shfl_xor_sync(0xffffffff, total_2, 1);
  const float t6 = maximum(total_2, other);
  const float other_2 = __shfl_xor_sync(0xffffffff, t6, 2);
  const float t7 = maximum(t6, other_2);
  const float other_3 = __shfl_xor_sync(0xffffffff, t7, 4);
  const float t8 = maximum(t7, other_3);
  const float other_4 = __shfl_xor_sync(0xffffffff, t8, 8);
  const float t9 = maximum(t8, other_4);
  const float other_5 = __shfl_xor_sync(0xffffffff, t9, 16);
  const float t10 = maximum(t9, other_5);
  if (t4) {
    parts[t3] = t10;
  }
  __syncthreads();
  if (t2) {
    top[0] = maximum(maximum(maximum(parts[0], parts[1]), parts[2]), parts[3]);
  }
  __syncthreads();
  float total_3 = 0.0f;
  #pragma unroll 4
  for (int d_2 = thread; d_2 < 256; d_2 += 128) {
    const Pack<float, 4> X_3 = *(const Pack<float, 4> *)&X[t + d_2 * 4];
    const float top_2 = top[0];
    const float t11 = add(add(add(total_3, expf(sub(X_3.at[0], top_2))), expf(sub(X_3.at[1], top_2))), expf(sub(X_3.at[2], top_2)));
    total_3 = add(t11, expf(sub(X_3.at[3], top_2)));
  }
  const float total_4 = total_3;
  const float other_6 = __shfl_xor_sync(0xffffffff, total_4, 1);
  const float t12 = add(total_4, other_6);
  const float other_7 = __shfl_xor_sync(0xffffffff, t12, 2);
  const float t13 = add(t12, other_7);
  const float other_8 = __shfl_xor_sync(0xffffffff, t13, 4);
  const float t14 = add(t13, other_8);
  const float other_9 = __shfl_xor_sync(0xffffffff, t14, 8);
  const float t15 = add(t14, other_9);
  const float other_10 = __shfl_xor_sync(0xffffffff, t15, 16);
  const float t16 = add(t15, other_10);
  if (t4) {
    parts_2[t3] = t16;
  }
  __syncthreads();
  if (t2) {
    sum[0] = add(add(add(parts_2[0], parts_2[1]), parts_2[2]), parts_2[3]);
  }
  __syncthreads();
  const int t17 = t + thread * 4;
  #pragma unroll 2
  for (int turn = 0; turn < 2; turn++) {
    const int t18 = t17 + turn * 512;
    const Pack<float, 4> X_4 = *(const Pack<float, 4> *)&X[t18];
    const float top_3 = top[0];
    const float sum_2 = sum[0];
    const Pack<float, 4> t19 = Pack<float, 4>{{
        expf(sub(X_4.at[0], top_3)) / sum_2,
        expf(sub(X_4.at[1], top_3)) / sum_2,
        expf(sub(X_4.at[2], top_3)) / sum_2,
        expf(sub(X_4.at[3], top_3)) / sum_2}};
    *(Pack<float, 4> *)&Y[t18] = t19;
  }
}
