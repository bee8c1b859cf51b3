// transpose for sm_80: launch the kernels in order, with 0 bytes of workspace.

// grid 512, block 256
extern "C" __global__ void __launch_bounds__(256, 1) transpose_0_Y(
    const float *__restrict__ X, float *__restrict__ Y) {
  __shared__ __align__(64) float X_2[1056];
  const int block = blockIdx.x;
  const int thread = threadIdx.x;
  const int t = block % 32;
  const int t2 = block / 32;
  const int t3 = thread % 32;
  const int t4 = thread / 32;
  const int t5 = t * 32;
  const int t6 = t5 + t4;
  const int t7 = t * 16384 + t2 * 32 + t3 + t4 * 512;
  const int t8 = t3 * 33 + t4;
  #pragma unroll 4
  for (int row = 0; row < 32; row += 8) {
    const int t9 = t7 + row * 512;
    const int t10 = t8 + row;
    if (t6 + row < 1000) {
      X_2[t10] = X[t9];
    }
  }
  __syncthreads();
  const bool t11 = t5 + t3 < 1000;
  const int t12 = t3 + t4 * 33;
  const int t13 = t5 + t2 * 32000 + t3 + t4 * 1000;
  #pragma unroll 4
  for (int row_2 = 0; row_2 < 32; row_2 += 8) {
    const int t14 = t12 + row_2 * 33;
    const int t15 = t13 + row_2 * 1000;
    if (t11) {
      Y[t15] = X_2[t14];
    }
  }
}
