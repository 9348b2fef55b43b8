// What all kernels share. The files are joined in the order of their names.
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#pragma OPENCL FP_CONTRACT OFF

// The two parameters of a buffer, and its elements.
#define BUFFER(name) global uchar* name##_memory, ulong name##_offset
#define AS(T, name) ((global T*)(name##_memory + name##_offset))

// Declares the number i of this work item. The last group may have some to spare.
#define ITEM(i)                    \
  const long i = get_global_id(0); \
  if (i >= items) return

// Every NaN that is written is this one.
static float canonical_float(float value) { return isnan(value) ? as_float(0x7FC00000) : value; }
static double canonical_double(double value) {
  return isnan(value) ? as_double(0x7FF8000000000000L) : value;
}
#define SET(T, name, i, value) AS(T, name)[i] = canonical_##T(value)

// Declares `total`, the sum of `term` for each j below count, in the order of lks.sum. Like the
// digits of a binary counter, two partial sums are added as soon as they are of one size.
#define TREE_SUM(T, total, j, count, term)                                     \
  T partials[64];                                                              \
  int kept = 0;                                                                \
  for (long j = 0; j < (count); ++j) {                                         \
    T sum = term;                                                              \
    for (long bits = j; bits % 2 != 0; bits /= 2) sum = partials[--kept] + sum; \
    partials[kept++] = sum;                                                    \
  }                                                                            \
  T total = kept > 0 ? partials[--kept] : 0;                                   \
  while (kept > 0) total = partials[--kept] + total

typedef struct {
  long index;
  int is_set;
} RangeError;

static bool is_in_range(long index, long limit, global RangeError* range_error) {
  if (index >= 0 && index < limit) return true;
  if (atomic_xchg(&range_error->is_set, 1) == 0) range_error->index = index;
  return false;
}
