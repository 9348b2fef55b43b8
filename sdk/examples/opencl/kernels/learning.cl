// The loss, with one work item for each row, and the optimisers' steps.

static double log_sum_exp(global const float* logits, long classes) {
  float peak = logits[0];
  for (long i = 1; i < classes; ++i) peak = fmax(peak, logits[i]);
  double total = 0;
  for (long i = 0; i < classes; ++i) total += exp(logits[i] - peak);
  return peak + log(total);
}

kernel void loss(long items, BUFFER(losses), BUFFER(logits), BUFFER(labels), long classes,
                 BUFFER(complaint)) {
  ITEM(row);
  global const float* values = AS(float, logits) + row * classes;
  const long label = AS(long, labels)[row];
  if (!is_in_range(label, classes, AS(Complaint, complaint))) return;
  AS(float, losses)[row] = log_sum_exp(values, classes) - values[label];
}

kernel void loss_backward(long items, BUFFER(dlogits), BUFFER(logits), BUFFER(labels), long classes,
                          float factor, BUFFER(complaint)) {
  ITEM(row);
  global const float* values = AS(float, logits) + row * classes;
  const long label = AS(long, labels)[row];
  if (!is_in_range(label, classes, AS(Complaint, complaint))) return;
  const double total = log_sum_exp(values, classes);
  for (long i = 0; i < classes; ++i) {
    AS(float, dlogits)[row * classes + i] = (exp((float)(values[i] - total)) - (i == label)) * factor;
  }
}

kernel void sgd(long items, BUFFER(weights), BUFFER(velocities), BUFFER(gradients), float rate,
                float momentum, float decay) {
  ITEM(i);
  const float weight = AS(float, weights)[i];
  const float gradient = AS(float, gradients)[i];
  const float velocity =
      momentum * AS(float, velocities)[i] + (decay != 0 ? gradient + decay * weight : gradient);
  AS(float, velocities)[i] = velocity;
  AS(float, weights)[i] = weight - rate * velocity;
}

kernel void adamw(long items, BUFFER(weights), BUFFER(firsts), BUFFER(seconds), BUFFER(gradients),
                  float beta1, float rest1, float beta2, float rest2, float keep, float stride,
                  float correction, float epsilon) {
  ITEM(i);
  const float gradient = AS(float, gradients)[i];
  const float first = beta1 * AS(float, firsts)[i] + rest1 * gradient;
  const float second = beta2 * AS(float, seconds)[i] + rest2 * (gradient * gradient);
  AS(float, firsts)[i] = first;
  AS(float, seconds)[i] = second;
  AS(float, weights)[i] =
      AS(float, weights)[i] * keep - stride * (first / (sqrt(second) / correction + epsilon));
}
