/* Calls one convolution at several lengths. docs/export.md has the commands that export and build it. */
#include <stdio.h>

#include "conv1d.h"

int main(void) {
  const float signal[6] = {1, 2, 3, 4, 5, 6}, filter[3] = {1, 0, 1};
  float result[4];

  for (int64_t length = 6; length > 0; length -= 2) {
    int64_t shape[3];
    int status = conv1d_O_shape(length, shape);
    if (status == TCDSL_OK) status = conv1d(length, signal, filter, result);
    if (status != TCDSL_OK) return status;

    printf("length %d:", (int)length);
    for (int64_t x = 0; x < shape[2]; x++) printf(" %g", result[x]);
    printf("\n");
  }
  printf("length 1: %s\n", conv1d(1, signal, filter, result) == TCDSL_ERROR_SIZE ? "too short" : "fits");
  return 0;
}
