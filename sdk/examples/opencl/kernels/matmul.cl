// The matrix product. A work item has a tile of 8 by 8 results, each of which is one chain of fused
// multiply-adds in the order of k. At an edge, the last row or column stands in for those beyond.

kernel void matmul(long items, BUFFER(c), BUFFER(a), BUFFER(b), long m, long n, long k, long flip_a,
                   long flip_b) {
  ITEM(tile);
  const long top = tile / ((n + 7) / 8) * 8;
  const long left = tile % ((n + 7) / 8) * 8;
  const long8 steps = (long8)(0, 1, 2, 3, 4, 5, 6, 7);
  const long8 rows = min(top + steps, m - 1) * (flip_a ? 1 : k);
  const long8 columns = min(left + steps, n - 1) * (flip_b ? k : 1);
  const bool is_dense = !flip_b && left + 8 <= n;

  float8 sums[8] = {0, 0, 0, 0, 0, 0, 0, 0};
  for (long j = 0; j < k; ++j) {
    global const float* u = AS(float, a) + j * (flip_a ? m : 1);
    global const float* v = AS(float, b) + j * (flip_b ? 1 : n);
    const float8 along = is_dense ? vload8(0, v + left)
                                  : (float8)(v[columns.s0], v[columns.s1], v[columns.s2],
                                             v[columns.s3], v[columns.s4], v[columns.s5],
                                             v[columns.s6], v[columns.s7]);
#define STEP(row) sums[row] = fma((float8)u[rows.s##row], along, sums[row]);
    STEP(0) STEP(1) STEP(2) STEP(3) STEP(4) STEP(5) STEP(6) STEP(7)
  }

  float results[64];
#define KEEP(row) vstore8(sums[row], row, results);
  KEEP(0) KEEP(1) KEEP(2) KEEP(3) KEEP(4) KEEP(5) KEEP(6) KEEP(7)
  for (long row = 0; row < min(8L, m - top); ++row) {
    for (long column = 0; column < min(8L, n - left); ++column) {
      SET(float, c, (top + row) * n + left + column, results[8 * row + column]);
    }
  }
}
