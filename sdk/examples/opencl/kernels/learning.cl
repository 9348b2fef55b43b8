// The loss, with one work item for each row, and the optimisers' steps.

static float peak_of(global const float* logits, long classes) {
  float peak = logits[0];
  for (long i = 1; i < classes; ++i) peak = fmax(peak, logits[i]);
  return peak;
}

static float total_of(global const float* logits, long classes, float peak) {
  TREE_SUM(float, total, i, classes, lks_exp(logits[i] - peak));
  return total;
}

kernel void loss(long items, BUFFER(losses), BUFFER(logits), BUFFER(labels), long classes,
                 BUFFER(range_error)) {
  ITEM(row);
  global const float* values = AS(float, logits) + row * classes;
  const long label = AS(long, labels)[row];
  if (!is_in_range(label, classes, AS(RangeError, range_error))) return;
  const float peak = peak_of(values, classes);
  SET(float, losses, row, lks_log(total_of(values, classes, peak)) + (peak - values[label]));
}

kernel void loss_backward(long items, BUFFER(dlogits), BUFFER(logits), BUFFER(labels), long classes,
                          float factor, BUFFER(range_error)) {
  ITEM(row);
  global const float* values = AS(float, logits) + row * classes;
  const long label = AS(long, labels)[row];
  if (!is_in_range(label, classes, AS(RangeError, range_error))) return;
  const float peak = peak_of(values, classes);
  const float total = total_of(values, classes, peak);
  for (long i = 0; i < classes; ++i) {
    SET(float, dlogits, row * classes + i, (lks_exp(values[i] - peak) / total - (i == label)) * factor);
  }
}

kernel void sgd(long items, BUFFER(weights), BUFFER(velocities), BUFFER(gradients), float rate,
                float momentum, float decay) {
  ITEM(i);
  const float weight = AS(float, weights)[i];
  const float gradient = AS(float, gradients)[i];
  const float velocity =
      momentum * AS(float, velocities)[i] + (decay != 0 ? gradient + decay * weight : gradient);
  SET(float, velocities, i, velocity);
  SET(float, weights, i, weight - rate * velocity);
}

kernel void adamw(long items, BUFFER(weights), BUFFER(firsts), BUFFER(seconds), BUFFER(gradients),
                  float beta1, float rest1, float beta2, float rest2, float keep, float stride,
                  float correction, float epsilon) {
  ITEM(i);
  const float gradient = AS(float, gradients)[i];
  const float first = beta1 * AS(float, firsts)[i] + rest1 * gradient;
  const float second = beta2 * AS(float, seconds)[i] + rest2 * (gradient * gradient);
  const float change = first / (sqrt(second) / correction + epsilon);
  SET(float, firsts, i, first);
  SET(float, seconds, i, second);
  SET(float, weights, i, AS(float, weights)[i] * keep - stride * change);
}
