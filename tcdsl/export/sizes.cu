// `sizes` starts with the run-time sizes. This fills in the rest, and says whether they fit.
static bool tcdsl_measure(int64_t *sizes) {
$steps
  for (int k = $given; k < $count; k++) {
    if (sizes[k] < 0) return false;
  }
  return true;
}
