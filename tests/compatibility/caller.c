/* Written against the headers of 7721bb8. Reads X, W and a seed as raw floats, and writes Y and the three gradients. */
#include <stdio.h>

#include "layer.h"
#include "layer_grad.h"
#include "spread.h"

int main(void) {
  float x[6 * 9], w[9 * 4], seed[6 * 4], gain = 3, y[6 * 4], d_x[6 * 9], d_w[9 * 4], d_gain;
  if (!fread(x, sizeof x, 1, stdin) || !fread(w, sizeof w, 1, stdin) || !fread(seed, sizeof seed, 1, stdin)) return 1;
  if (layer(x, w, &gain, y) != TCDSL_OK) return 2;
  if (layer_grad(x, w, &gain, seed, d_x, d_w, &d_gain) != TCDSL_OK) return 3;
  fwrite(y, sizeof y, 1, stdout);
  fwrite(d_x, sizeof d_x, 1, stdout);
  fwrite(d_w, sizeof d_w, 1, stdout);
  fwrite(&d_gain, sizeof d_gain, 1, stdout);

  const float terms[3] = {1, 2, 4};
  const int32_t places[3] = {5, 0, 4}, twos[3] = {2, 2, 2}, ones[3] = {1, 1, 1}, zeros[3] = {0, 0, 0};
  float totals[3] = {10, 20, 30};
  if (spread(terms, places, twos, totals) != TCDSL_OK) return 4;
  if (totals[0] != 12 || totals[1] != 20 || totals[2] != 35) return 5;
  if (spread(terms, places, ones, totals) != TCDSL_ERROR_BOUNDS) return 6;
  if (spread(terms, places, zeros, totals) != TCDSL_ERROR_DIVISION) return 7;
  return spread(NULL, places, twos, totals) == TCDSL_ERROR_POINTER ? 0 : 8;
}
