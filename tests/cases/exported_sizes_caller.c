/* Runs `blur` and its gradient at each L and B among the arguments. It reads X, W and a seed, and writes the results. */
#include <stdio.h>
#include <stdlib.h>

#include "blur.h"
#include "blur_grad.h"

static float *array(int64_t count, int is_input) {
  float *values = count ? (float *)malloc(count * sizeof(float)) : NULL;
  if (is_input && count && fread(values, sizeof(float), count, stdin) != (size_t)count) exit(100);
  return values;
}

static void finish(float *values, int64_t count) {
  if (count) fwrite(values, sizeof(float), count, stdout);
  free(values);
}

static void check(int status) {
  if (status != TCDSL_OK) exit(status);
}

int main(int count, char **arguments) {
  for (int k = 1; k + 1 < count; k += 2) {
    const int64_t L = atoi(arguments[k]), B = atoi(arguments[k + 1]);
    int64_t y[2], d_x[2], d_w[1];
    check(blur_Y_shape(L, B, y));
    check(blur_grad_d_X_shape(B, L, d_x));
    check(blur_grad_d_W_shape(B, L, d_w));
    float *X = array(B * L, 1), *W = array(3, 1), *d_Y = array(y[0] * y[1], 1);
    float *Y = array(y[0] * y[1], 0), *d_X = array(d_x[0] * d_x[1], 0), *d_W = array(d_w[0], 0);
    check(blur(L, B, X, W, Y));
    check(blur_grad(B, L, X, W, d_Y, d_X, d_W));
    finish(Y, y[0] * y[1]), finish(d_X, d_x[0] * d_x[1]), finish(d_W, d_w[0]);
    free(X), free(W), free(d_Y);
  }
  return 0;
}
