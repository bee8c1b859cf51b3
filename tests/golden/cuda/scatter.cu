// count for sm_80: launch the kernels in order, with 64 bytes of workspace.

namespace count_helpers {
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
// Integers wrap, and floats round: no compiler may fuse this with another operation.
__device__ __forceinline__ float mul(float a, float b) { return __fmul_rn(a, b); }
__device__ __forceinline__ double mul(double a, double b) { return __dmul_rn(a, b); }
template <typename T> __device__ __forceinline__ T mul(T a, T b) { return (T)((unsigned long long)a * (unsigned long long)b); }
template <typename T> __device__ __forceinline__ T floor_div(T a, T b) {
  if (b == 0 || (b < 0 && b == (T)-1)) return mul(a, b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
template <typename T> __device__ __forceinline__ T floor_mod(T a, T b) { return b == 0 ? b : sub(a, mul(floor_div(a, b), b)); }
template <typename T> __device__ __forceinline__ T minimum(T a, T b) { return a < b || a != a ? a : b; }
}

// grid 1, block 256, failure0 at workspace + 0
extern "C" __global__ void __launch_bounds__(256, 1) count_0_failure0(
    const int *__restrict__ P, long long *__restrict__ failure0) {
  using namespace count_helpers;
  __shared__ __align__(64) long long parts[8];
  const int thread = threadIdx.x;
  long long total = 9223372036854775807ll;
  #pragma unroll 4
  for (int i = thread; i < 1250; i += 256) {
    const long long total_2 = total;
    const int t = i * 4;
    const Pack<int, 4> P_2 = *(const Pack<int, 4> *)&P[t];
    const int t2 = P_2.at[0];
    const long long t3 = t2 < 0 || t2 >= 256 ? minimum(total_2, (long long)t) : total_2;
    const int t4 = P_2.at[1];
    const long long t5 = t4 < 0 || t4 >= 256 ? minimum(t3, (long long)(t + 1)) : t3;
    const int t6 = P_2.at[2];
    const long long t7 = t6 < 0 || t6 >= 256 ? minimum(t5, (long long)(t + 2)) : t5;
    const int t8 = P_2.at[3];
    total = t8 < 0 || t8 >= 256 ? minimum(t7, (long long)(t + 3)) : t7;
  }
  const long long total_3 = total;
  const long long other = __shfl_xor_sync(0xffffffff, total_3, 1);
  const long long t9 = minimum(total_3, other);
  const long long other_2 = __shfl_xor_sync(0xffffffff, t9, 2);
  const long long t10 = minimum(t9, other_2);
  const long long other_3 = __shfl_xor_sync(0xffffffff, t10, 4);
  const long long t11 = minimum(t10, other_3);
  const long long other_4 = __shfl_xor_sync(0xffffffff, t11, 8);
  const long long t12 = minimum(t11, other_4);
  const long long other_5 = __shfl_xor_sync(0xffffffff, t12, 16);
  const long long t13 = minimum(t12, other_5);
  const bool t14 = thread < 1;
  const int t15 = thread / 32;
  if (thread % 32 < 1) {
    parts[t15] = t13;
  }
  __syncthreads();
  if (t14) {
    const long long t16 = minimum(minimum(minimum(minimum(minimum(parts[0], parts[1]), parts[2]), parts[3]), parts[4]), parts[5]);
    failure0[0] = minimum(minimum(t16, parts[6]), parts[7]);
  }
}

// grid 1, block 1, failure0 at workspace + 0
extern "C" __global__ void __launch_bounds__(1, 1) count_1_check(
    const int *__restrict__ P, const long long *__restrict__ failure0, long long *error) {
  using namespace count_helpers;
  if (failure0[0] != 9223372036854775807ll) {
    const int t = floor_mod(failure0[0], (long long)5000);
    if (error[0] != 0) return;
    error[0] = 1;
    error[1] = 3;
    error[2] = t;
    error[3] = 0;
    error[4] = P[t];
    return;
  }
}

// grid 1, block 256
extern "C" __global__ void __launch_bounds__(256, 1) count_2_H(
    int *__restrict__ H) {
  const int thread = threadIdx.x;
  H[thread] = 0;
}

// grid 20, block 256
extern "C" __global__ void __launch_bounds__(256, 1) count_3_H(
    const int *__restrict__ P, int *__restrict__ H) {
  using namespace count_helpers;
  const int block = blockIdx.x;
  const int thread = threadIdx.x;
  const int t = block * 256 + thread;
  const bool t2 = t < 5000;
  const int t3 = t % 5000;
  int total = 0;
  if (t2) {
    total = add(total, 1);
  }
  const int total_2 = total;
  const bool t4 = total_2 != 0;
  if (t2) {
    const int t5 = P[t3];
    if (t4 && (t5 >= 0 && t5 < 256)) {
      atomicAdd(&H[t5], total_2);
    }
  }
}
