// Arithmetic and reductions, in float and in double. A reduction has one work item for each result.

#define KERNELS(T)                                                                                \
  kernel void binary_##T(long items, BUFFER(y), BUFFER(a), BUFFER(b), long function) {            \
    ITEM(i);                                                                                      \
    const T u = AS(T, a)[i];                                                                      \
    const T v = AS(T, b)[i];                                                                      \
    const T result = function == 0   ? u + v                                                      \
                     : function == 1 ? u - v                                                      \
                     : function == 2 ? u * v                                                      \
                     : function == 3 ? u / v                                                      \
                                     : (v > 0 ? u : 0);                                           \
    SET(T, y, i, result);                                                                         \
  }                                                                                               \
                                                                                                  \
  kernel void scale_##T(long items, BUFFER(y), BUFFER(x), double factor) {                        \
    ITEM(i);                                                                                      \
    SET(T, y, i, AS(T, x)[i] * (T)factor);                                                        \
  }                                                                                               \
                                                                                                  \
  kernel void clamp_##T(long items, BUFFER(y), BUFFER(x), double low, double high) {              \
    ITEM(i);                                                                                      \
    const T value = AS(T, x)[i];                                                                  \
    SET(T, y, i, value < (T)low ? (T)low : value > (T)high ? (T)high : value);                    \
  }                                                                                               \
                                                                                                  \
  kernel void add_bias_##T(long items, BUFFER(y), BUFFER(x), BUFFER(bias), long columns) {        \
    ITEM(i);                                                                                      \
    SET(T, y, i, AS(T, x)[i] + AS(T, bias)[i % columns]);                                         \
  }                                                                                               \
                                                                                                  \
  kernel void sum_##T(long items, BUFFER(y), BUFFER(x), long length, long inner) {                \
    ITEM(i);                                                                                      \
    global const T* values = AS(T, x) + i / inner * length * inner + i % inner;                   \
    TREE_SUM(T, total, j, length, values[j * inner]);                                             \
    SET(T, y, i, total);                                                                          \
  }                                                                                               \
                                                                                                  \
  kernel void greatest_##T(long items, BUFFER(y), BUFFER(x), long length, long inner,             \
                           long gives_place) {                                                    \
    ITEM(i);                                                                                      \
    global const T* values = AS(T, x) + i / inner * length * inner + i % inner;                   \
    long best = 0;                                                                                \
    for (long j = 1; j < length && !isnan(values[best * inner]); ++j) {                           \
      if (!(values[j * inner] <= values[best * inner])) best = j;                                 \
    }                                                                                             \
    if (gives_place) {                                                                            \
      AS(long, y)[i] = best;                                                                      \
    } else {                                                                                      \
      SET(T, y, i, values[best * inner]);                                                         \
    }                                                                                             \
  }

KERNELS(float)
KERNELS(double)
