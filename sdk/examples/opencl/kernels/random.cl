// Operations that draw on Philox, which the SDK's philox.h supplies.

static float unit(ulong key, ulong stream, ulong counter, long i) {
  return lks_unit_float(lks_philox(key, stream, counter + i / 4).words[i % 4]);
}

kernel void draw_uniform(long items, BUFFER(y), float low, float high, ulong key, ulong stream,
                         ulong counter) {
  ITEM(i);
  const float value = low + unit(key, stream, counter, i) * (high - low);
  SET(float, y, i, value < high ? value : nextafter(high, low));
}

kernel void draw_normal(long items, BUFFER(y), float mean, float deviation, ulong key, ulong stream,
                        ulong counter) {
  ITEM(i);
  const float radius = sqrt(-2 * lks_log(1 - unit(key, stream, counter, i - i % 2)));
  const float angle = 2 * unit(key, stream, counter, i - i % 2 + 1);
  SET(float, y, i, mean + deviation * (radius * (i % 2 == 0 ? lks_cospi(angle) : lks_sinpi(angle))));
}

kernel void dropout(long items, BUFFER(y), BUFFER(x), float probability, ulong key, ulong stream,
                    ulong counter) {
  ITEM(i);
  const bool is_dropped = unit(key, stream, counter, i) < probability;
  SET(float, y, i, is_dropped ? 0 : AS(float, x)[i] * (1 / (1 - probability)));
}
