/* Calls a convolution and its gradient from C. docs/export.md has the commands that export and build it. */
#include <stdio.h>

#include "conv2d.h"
#include "conv2d_grad.h"

int main(void) {
  const float image[3][3] = {{1, 2, 3}, {4, 5, 6}, {7, 8, 9}}, filter[2][2] = {{1, 0}, {0, 1}};
  const float seed[2][2] = {{1, 1}, {1, 1}};
  float result[2][2], d_image[3][3], d_filter[2][2];

  int status = conv2d(image[0], filter[0], result[0]);
  if (status == TCDSL_OK) status = conv2d_grad(image[0], filter[0], seed[0], d_image[0], d_filter[0]);
  if (status != TCDSL_OK) return status;

  printf("result:   %g %g %g %g\n", result[0][0], result[0][1], result[1][0], result[1][1]);
  printf("d_filter: %g %g %g %g\n", d_filter[0][0], d_filter[0][1], d_filter[1][0], d_filter[1][1]);
  return 0;
}
