// One step of a formula in sizes: + - * / %, or < for min and > for max. Division rounds down.
// INT64_MIN stands for a number that is too large, and for whatever is computed from one.
static int64_t tcdsl_step(int64_t a, char op, int64_t b) {
  if (a == INT64_MIN || b == INT64_MIN) return INT64_MIN;
  switch (op) {
    case '+': return (b > 0 ? a <= INT64_MAX - b : a >= -INT64_MAX - b) ? a + b : INT64_MIN;
    case '-': return tcdsl_step(a, '+', -b);
    case '*': return a == 0 || (b < 0 ? -b : b) <= INT64_MAX / (a < 0 ? -a : a) ? a * b : INT64_MIN;
    case '<': return a < b ? a : b;
    case '>': return a > b ? a : b;
  }
  if (b == 0) return INT64_MIN;
  const bool is_rounded_up = a % b != 0 && (a < 0) != (b < 0);
  return op == '/' ? a / b - is_rounded_up : a % b + is_rounded_up * b;
}
