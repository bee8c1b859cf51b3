// The host's side.

#include <cuda_runtime.h>

#include "$name.h"

static int tcdsl_status(cudaError_t error) {
  return error == cudaSuccess ? TCDSL_OK : error == cudaErrorMemoryAllocation ? TCDSL_ERROR_MEMORY : TCDSL_ERROR_DEVICE;
}

$size_functions// No array with elements is null or misaligned, and no output overlaps an argument before it.
static bool tcdsl_are_usable(const void *const *pointers$sizes_parameter) {
  ${storage}const uintptr_t bytes[] = {$bytes}, alignments[] = {$alignments};
  for (int k = 0; k < $count; k++) {
    const uintptr_t start = (uintptr_t)pointers[k];
    if (bytes[k] == 0) continue;
    if (start == 0 || start % alignments[k] != 0) return false;
    for (int j = 0; k >= $inputs && j < k; j++) {
      const uintptr_t other = (uintptr_t)pointers[j];
      if (bytes[j] != 0 && start < other + bytes[j] && other < start + bytes[k]) return false;
    }
  }
  return true;
}

static int tcdsl_enqueue(const void *const *pointers$sizes_parameter, char *workspace, cudaStream_t stream) {
  if (!tcdsl_are_usable(pointers$sizes)) return TCDSL_ERROR_POINTER;
  if ($workspace_bytes && (!workspace || (uintptr_t)workspace % 256 != 0)) return TCDSL_ERROR_POINTER;
  cudaError_t error = cudaSuccess;
$launches
  return tcdsl_status(error);
}

static int tcdsl_wait(const void *workspace, cudaStream_t stream) {
$wait
}

$enqueuing {$measuring
  const void *const pointers[] = {$pointers};
  return tcdsl_enqueue(pointers$sizes, (char *)workspace, stream);
}

$waiting {
  return tcdsl_wait(workspace, stream);
}

$blocking {$measuring
  const void *const pointers[] = {$pointers};
  void *workspace = nullptr;
  int status = $workspace_bytes ? tcdsl_status(cudaMalloc(&workspace, $workspace_bytes)) : TCDSL_OK;
  if (status == TCDSL_OK) status = tcdsl_enqueue(pointers$sizes, (char *)workspace, 0);
  if (status == TCDSL_OK) status = tcdsl_wait(workspace, 0);
  if (workspace) cudaFree(workspace);
  return status;
}
