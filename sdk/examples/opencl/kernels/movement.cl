// Operations on elements of any type: fill, cast and gather.

enum { F32, F64, F16, BF16, I32, I64, U8 };  // As lks_type.

kernel void fill(long items, BUFFER(y), long size, long bits) {
  ITEM(i);
  for (long byte = 0; byte < size; ++byte) AS(uchar, y)[i * size + byte] = bits >> 8 * byte;
}

kernel void gather_rows(long items, BUFFER(y), BUFFER(table), BUFFER(indices), long rows, long size,
                        BUFFER(range_error)) {
  ITEM(i);
  const long row = AS(long, indices)[i];
  if (!is_in_range(row, rows, AS(RangeError, range_error))) return;
  for (long byte = 0; byte < size; ++byte) {
    AS(uchar, y)[i * size + byte] = AS(uchar, table)[row * size + byte];
  }
}

// The way to 16 bits leads through a float. One that is cut towards zero, with its last bit set if
// anything was lost, rounds on as the value itself would have.
static float sticky(float cut, bool is_exact) { return as_float(as_uint(cut) | !is_exact); }

static ushort to_bfloat16(float value) {
  const uint bits = as_uint(value);
  return isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static long saturated(double value) {
  return isnan(value) ? 0 : value >= 0x1p63 ? LONG_MAX : value <= -0x1p63 ? LONG_MIN : (long)value;
}

// The float next to the value on the side of zero, whichever way `nearest` was rounded.
static float toward_zero(float nearest, bool is_too_far) {
  return as_float(as_uint(nearest) - is_too_far);
}

kernel void cast(long items, BUFFER(y), BUFFER(x), long to, long from) {
  ITEM(i);
  // Each type fits one of these two exactly.
  const bool is_whole = from >= I32;
  long whole = 0;
  double real = 0;
  switch (from) {
    case F32: real = AS(float, x)[i]; break;
    case F64: real = AS(double, x)[i]; break;
    case F16: real = vload_half(i, AS(half, x)); break;
    case BF16: real = as_float((uint)AS(ushort, x)[i] << 16); break;
    case I32: whole = AS(int, x)[i]; break;
    case I64: whole = AS(long, x)[i]; break;
    default: whole = AS(uchar, x)[i];
  }
  if (!is_whole) whole = saturated(real);

  const float nearest = is_whole ? (float)whole : (float)real;
  if (to == F16 || to == BF16) {
    const ulong size = (ulong)fabs(is_whole ? nearest : 0);
    const bool is_exact = is_whole ? size == abs(whole) : nearest == real || isnan(real);
    const bool is_too_far = is_whole ? size > abs(whole) : fabs(nearest) > fabs(real);
    const float value = sticky(toward_zero(nearest, is_too_far), is_exact);
    if (to == F16) vstore_half_rte(value, i, AS(half, y));
    if (to == F16 && isnan(value)) AS(ushort, y)[i] = 0x7E00;
    if (to == BF16) AS(ushort, y)[i] = to_bfloat16(value);
  }
  if (to == F32) SET(float, y, i, nearest);
  if (to == F64) SET(double, y, i, is_whole ? (double)whole : real);
  if (to == I32) AS(int, y)[i] = convert_int_sat(whole);
  if (to == I64) AS(long, y)[i] = whole;
  if (to == U8) AS(uchar, y)[i] = convert_uchar_sat(whole);
}
