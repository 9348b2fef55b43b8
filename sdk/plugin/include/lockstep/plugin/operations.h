/* The standard operations: for each, its name and signature, and above them its meaning.
 *
 * Unless a definition says otherwise:
 *   - T is the call's type, and every buffer holds T, dense and row-major;
 *   - any size may be 0, and then nothing is read. An empty buffer's memory may be null;
 *   - a "real" is rounded to T before use;
 *   - an operation is "exact": each +, -, * and / that its formula shows is one IEEE 754 operation,
 *     rounded to nearest even, never fused, with subnormals kept;
 *   - an output may be the very same memory as an input where the definition says "in place".
 *     No other overlap occurs.
 *
 * An index or label out of range touches no memory outside the buffers. It is LKS_INVALID_ARGUMENT,
 * from the call or from the next event on the stream.
 *
 * Some definitions give a tolerance, and then "Arithmetic 1": the one result of a plugin that
 * declares that version in LKS_EXTENSION_ARITHMETIC. Such a plugin also writes each NaN as the
 * type's positive quiet one with no payload, except in lks.fill and lks.gather_rows, which copy
 * bits. Any other plugin may give any NaN.
 *
 * The core set comes first. It suffices to train, and will never grow.
 */
#ifndef LOCKSTEP_PLUGIN_OPERATIONS_H
#define LOCKSTEP_PLUGIN_OPERATIONS_H

/* All types. Each element of y gets the low bytes of `bits`. */
#define LKS_OP_FILL "lks.fill", "write y, int count, int bits"

/* All types; x holds the lks_type `from`. To a floating type, the value is rounded once, to nearest
 * even. To an integer type it is cut towards zero and saturates, and NaN becomes 0. */
#define LKS_OP_CAST "lks.cast", "write y, read x, int count, int from"

/* f32, f64; in place. y = a + b, a - b, a * b, a / b. */
#define LKS_OP_ADD "lks.add", "write y, read a, read b, int count"
#define LKS_OP_SUBTRACT "lks.subtract", "write y, read a, read b, int count"
#define LKS_OP_MULTIPLY "lks.multiply", "write y, read a, read b, int count"
#define LKS_OP_DIVIDE "lks.divide", "write y, read a, read b, int count"

/* f32, f64; in place. y = x * factor. */
#define LKS_OP_SCALE "lks.scale", "write y, read x, int count, real factor"

/* f32, f64; in place. y = x < low ? low : x > high ? high : x, which keeps a NaN. */
#define LKS_OP_CLAMP "lks.clamp", "write y, read x, int count, real low, real high"

/* f32, f64; in place. y[r][c] = x[r][c] + bias[c]. */
#define LKS_OP_ADD_BIAS "lks.add_bias", "write y, read x, read bias, int rows, int columns"

/* f32, f64; in place. y = x < 0 ? 0 : x, which keeps a NaN. */
#define LKS_OP_RELU "lks.relu", "write y, read x, int count"

/* f32, f64; in place. dx = y > 0 ? dy : 0. */
#define LKS_OP_RELU_BACKWARD "lks.relu_backward", "write dx, read dy, read y, int count"

/* f32. c[m][n] = A[m][k] B[k][n], where a holds A, or its transpose if transpose_a is 1, and
 * likewise b. With k = 0, c is zero. Each result is within (k + 1) * 2^-23 * sum |A| |B|.
 * Arithmetic 1: from c = +0, c = fma(A[i][p], B[p][j], c) for p = 0, 1, 2, ... */
#define LKS_OP_MATMUL \
  "lks.matmul", "write c, read a, read b, int m, int n, int k, int transpose_a, int transpose_b"

/* f32, f64. Reductions of x[outer][length][inner] over its middle axis, to y[outer][inner].
 * A sum of nothing is 0; any other is within length * epsilon * sum |x|, in an order that follows
 * from the three sizes. For max and argmax, length is above 0 and a NaN is the greatest value.
 * argmax writes the first place of the greatest value, as i64, and max the value there.
 * Arithmetic 1: a sum adds neighbours (2i, 2i + 1) level by level, and carries an odd one up. */
#define LKS_OP_SUM "lks.sum", "write y, read x, int outer, int length, int inner"
#define LKS_OP_MAX "lks.max", "write y, read x, int outer, int length, int inner"
#define LKS_OP_ARGMAX "lks.argmax", "write y, read x, int outer, int length, int inner"

/* f32; labels are i64. losses[r] = log(sum exp(logits[r])) - logits[r][labels[r]], without
 * overflow, and within 1e-5 * (1 + |result|). A logit of -infinity is a class of probability 0.
 * Arithmetic 1: with peak = max(logits[r]), e[c] = lks_exp(logits[r][c] - peak) and total = the
 * lks.sum of e, it is lks_log(total) + (peak - logits[r][labels[r]]). See elementary.h. */
#define LKS_OP_SOFTMAX_CROSS_ENTROPY \
  "lks.softmax_cross_entropy", "write losses, read logits, read labels, int rows, int classes"

/* f32; labels are i64. dlogits[r][c] = (softmax(logits[r])[c] - (c == labels[r])) * scale,
 * within 1e-5 * |scale|. Arithmetic 1: the softmax is e[c] / total. */
#define LKS_OP_SOFTMAX_CROSS_ENTROPY_BACKWARD \
  "lks.softmax_cross_entropy_backward",       \
      "write dlogits, read logits, read labels, int rows, int classes, real scale"

/* All types; indices are i64. y[i] = table[indices[i]] for i below count, in rows of `columns`. */
#define LKS_OP_GATHER_ROWS \
  "lks.gather_rows", "write y, read table, read indices, int count, int rows, int columns"

/* Random operations. Element i uses word (i mod 4) of lks_philox(key, stream, counter + i / 4), and
 * u is lks_unit_float of that word. See philox.h. */

/* f32. y = low + u * (high - low); if that rounds up to high, the float below high, or low if the
 * two are equal. */
#define LKS_OP_UNIFORM \
  "lks.uniform", "write y, int count, real low, real high, int key, int stream, int counter"

/* f32. With r = sqrt(-2 log(1 - u[2j])) and t = 2 pi u[2j + 1], y[2j] = mean + deviation * r cos t
 * and y[2j + 1] = mean + deviation * r sin t, within 1e-5 * (|mean| + deviation).
 * Arithmetic 1: r = sqrt(-2 * lks_log(1 - u[2j])), y[2j] = mean + deviation * (r * lks_cospi(2 *
 * u[2j + 1])), and y[2j + 1] likewise with lks_sinpi. */
#define LKS_OP_NORMAL \
  "lks.normal", "write y, int count, real mean, real deviation, int key, int stream, int counter"

/* f32; in place. y = u < probability ? 0 : x * (1 / (1 - probability)), with probability in [0, 1].
 * It is its own backward pass. */
#define LKS_OP_DROPOUT \
  "lks.dropout", "write y, read x, int count, real probability, int key, int stream, int counter"

/* f32. g = gradient, or gradient + decay * weight if decay is not 0;
 * velocity = momentum * velocity + g; weight = weight - rate * velocity. */
#define LKS_OP_SGD                                                                           \
  "lks.sgd",                                                                                 \
      "update weight, update velocity, read gradient, int count, real rate, real momentum, " \
      "real decay"

/* f32. first = beta1 * first + rest1 * gradient; second = beta2 * second + rest2 * (gradient *
 * gradient); weight = weight * keep - step * (first / (sqrt(second) / correction + epsilon)),
 * where rest1 and rest2 are 1 - beta1 and 1 - beta2, taken before rounding. At step t of AdamW,
 * keep = 1 - rate * decay, step = rate / (1 - beta1^t), and correction = sqrt(1 - beta2^t). */
#define LKS_OP_ADAMW                                                                       \
  "lks.adamw",                                                                             \
      "update weight, update first, update second, read gradient, int count, real beta1, " \
      "real beta2, real keep, real step, real correction, real epsilon"

/* ---- Optional: where a backend lacks one of these, the host composes it from the core set ---- */

/* f16, bf16; c is f32. As lks.matmul of a and b cast to f32: the sum is kept in f32. The tolerance
 * is twice as wide, since matrix units may round their sums towards zero. */
#define LKS_OP_MATMUL_MIXED \
  "lks.matmul_mixed",       \
      "write c, read a, read b, int m, int n, int k, int transpose_a, int transpose_b"

/* f32. The gradient of a layer's weights over several shards of k samples each. With
 * a[shards][k][m] and b[shards][k][n], c[m][n] is the lks.sum, over the shards, of the lks.matmul
 * of a[shard] transposed and b[shard]. shards is above 0. Within (k + shards) * 2^-23 * sum |a|
 * |b|. */
#define LKS_OP_MATMUL_SHARDS \
  "lks.matmul_shards", "write c, read a, read b, int m, int n, int k, int shards"

#endif
