// Correctly rounded float32 division and square root in integers, for devices whose own may be
// a few ulp off. Zeros, infinities and NaN are left to the device, which must get those right.

// A finite, nonzero magnitude as significand * 2^exponent, with bit 23 of the significand set.
INLINE uint significand(float x, int *exponent) {
  const uint bits = as_uint(x) & 0x7fffffff;
  const int shift = max((int)clz(bits) - 8, 0);
  *exponent = max((int)(bits >> 23), 1) - 150 - shift;
  return (bits << shift & 0x7fffff) | 0x800000;
}

INLINE bool is_ordinary(float x) { return isfinite(x) && x != 0; }

// The bits of (whole + a fraction, if inexact) * 2^exponent. `whole` has 25 to 28 bits.
INLINE uint nearest_float(uint whole, bool inexact, int exponent) {
  const int dropped = max(8 - (int)clz(whole), -149 - exponent);
  if (dropped > 29) return 0;
  const uint kept = whole >> dropped, rest = whole - (kept << dropped);
  const uint up = 2 * rest + ((kept & 1) | inexact) > 1u << dropped;
  return min(((uint)min(exponent + dropped + 149, 255) << 23) + kept + up, 0x7f800000u);
}

INLINE float exact_div(float a, float b) {
  // Ones stand in for ordinary operands, whose reciprocals could overflow or vanish.
  const float special =
      (is_ordinary(a) ? copysign(1.0f, a) : a) / (is_ordinary(b) ? copysign(1.0f, b) : b);
  if (!is_ordinary(a) || !is_ordinary(b)) return special;
  int above, below;
  const ulong dividend = (ulong)significand(a, &above) << 26, divisor = significand(b, &below);
  const ulong whole = dividend / divisor;
  const uint bits = nearest_float(whole, whole * divisor != dividend, above - below - 26);
  return copysign(as_float(bits), special);
}

INLINE float exact_sqrt(float x) {
  if (!is_ordinary(x) || x < 0) return sqrt(x);
  int exponent;
  ulong square = significand(x, &exponent);
  const int shift = 26 + (exponent & 1);
  square <<= shift;
  ulong root = sqrt((float)square);
  root = (root + square / root) / 2;  // Newton's step lands on the whole root, or one above
  root -= root * root > square;
  return as_float(nearest_float(root, root * root != square, (exponent - shift) / 2));
}
