// Frozen at version 1: never edit this file to follow a change.
//
// The core set as plain loops. lockstep/plugin/operations.h defines each operation.
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numbers>
#include <string>

#include <lockstep/plugin/philox.h>
#include <lockstep/plugin/types.hpp>

#include "device.hpp"

namespace backend {
namespace {

using std::int64_t;
using Buffer = lks_buffer;

float f32(double value) { return static_cast<float>(value); }

// y[i] = function(T{}, i), where T is float or double.
template <class Function>
void set_each(lks_type type, Buffer y, int64_t count, const Function& function) {
  plugin::visit_float(type, [&]<class T>(T) {
    for (int64_t i = 0; i < count; ++i) at<T>(y)[i] = static_cast<T>(function(T{}, i));
  });
}

int64_t index_at(Buffer indices, int64_t place, int64_t limit) {
  const int64_t index = at<int64_t>(indices)[place];
  if (index >= 0 && index < limit) return index;
  throw plugin::Error(LKS_INVALID_ARGUMENT,
                      "the index " + std::to_string(index) + " is out of range");
}

void fill(Stream& /*stream*/, lks_type type, Buffer y, int64_t count, int64_t bits) {
  const std::size_t size = plugin::type_size(type);
  for (int64_t i = 0; i < count; ++i) std::memcpy(at(y) + i * size, &bits, size);
}

void cast(Stream& /*stream*/, lks_type type, Buffer y, Buffer x, int64_t count, int64_t from) {
  plugin::visit_type(type, [&]<class To>(To) {
    plugin::visit_type(static_cast<lks_type>(from), [&]<class From>(From) {
      std::transform(at<From>(x), at<From>(x) + count, at<To>(y), plugin::convert<To, From>);
    });
  });
}

void gather_rows(Stream& /*stream*/, lks_type type, Buffer y, Buffer table, Buffer indices,
                 int64_t count, int64_t rows, int64_t columns) {
  const std::size_t size = columns * plugin::type_size(type);
  for (int64_t i = 0; i < count; ++i)
    std::copy_n(at(table) + index_at(indices, i, rows) * size, size, at(y) + i * size);
}

template <class Function>
void binary(Stream& /*stream*/, lks_type type, Buffer y, Buffer a, Buffer b, int64_t count) {
  set_each(type, y, count,
           [&]<class T>(T, int64_t i) { return Function()(at<T>(a)[i], at<T>(b)[i]); });
}

void scale(Stream& /*stream*/, lks_type type, Buffer y, Buffer x, int64_t count, double factor) {
  set_each(type, y, count,
           [&]<class T>(T, int64_t i) { return at<T>(x)[i] * static_cast<T>(factor); });
}

void clamp(Stream& /*stream*/, lks_type type, Buffer y, Buffer x, int64_t count, double low,
           double high) {
  set_each(type, y, count, [&]<class T>(T, int64_t i) {
    return std::clamp(at<T>(x)[i], static_cast<T>(low), static_cast<T>(high));
  });
}

void add_bias(Stream& /*stream*/, lks_type type, Buffer y, Buffer x, Buffer bias, int64_t rows,
              int64_t columns) {
  set_each(type, y, rows * columns,
           [&]<class T>(T, int64_t i) { return at<T>(x)[i] + at<T>(bias)[i % columns]; });
}

void relu(Stream& /*stream*/, lks_type type, Buffer y, Buffer x, int64_t count) {
  set_each(type, y, count, [&]<class T>(T zero, int64_t i) { return std::max(at<T>(x)[i], zero); });
}

void relu_backward(Stream& /*stream*/, lks_type type, Buffer dx, Buffer dy, Buffer y,
                   int64_t count) {
  set_each(type, dx, count,
           [&]<class T>(T zero, int64_t i) { return at<T>(y)[i] > 0 ? at<T>(dy)[i] : zero; });
}

void matmul(Stream& /*stream*/, lks_type type, Buffer c, Buffer a, Buffer b, int64_t m, int64_t n,
            int64_t k, int64_t flip_a, int64_t flip_b) {
  set_each(type, c, m * n, [&](auto, int64_t i) {
    const float* left = at<float>(a) + (flip_a != 0 ? i / n : i / n * k);
    const float* right = at<float>(b) + (flip_b != 0 ? i % n * k : i % n);
    float total = 0;
    for (int64_t j = 0; j < k; ++j)
      total += left[flip_a != 0 ? j * m : j] * right[flip_b != 0 ? j : j * n];
    return total;
  });
}

// The first of the values that make up result i of a reduction. They are `inner` apart.
template <class T>
const T* column(Buffer x, int64_t i, int64_t length, int64_t inner) {
  return at<T>(x) + i / inner * length * inner + i % inner;
}

void sum(Stream& /*stream*/, lks_type type, Buffer y, Buffer x, int64_t outer, int64_t length,
         int64_t inner) {
  set_each(type, y, outer * inner, [&]<class T>(T total, int64_t i) {
    for (int64_t j = 0; j < length; ++j) total += column<T>(x, i, length, inner)[j * inner];
    return total;
  });
}

template <bool GivesPlace>
void greatest(Stream& /*stream*/, lks_type type, Buffer y, Buffer x, int64_t outer, int64_t length,
              int64_t inner) {
  plugin::visit_float(type, [&]<class T>(T) {
    for (int64_t i = 0; i < outer * inner; ++i) {
      const T* values = column<T>(x, i, length, inner);
      int64_t best = 0;
      for (int64_t j = 1; j < length && !std::isnan(values[best * inner]); ++j) {
        if (!(values[j * inner] <= values[best * inner])) best = j;
      }
      if (GivesPlace) at<int64_t>(y)[i] = best;
      if (!GivesPlace) at<T>(y)[i] = values[best * inner];
    }
  });
}

double log_sum_exp(const float* logits, int64_t classes) {
  const double peak = *std::max_element(logits, logits + classes);
  double total = 0;
  for (int64_t i = 0; i < classes; ++i) total += std::exp(logits[i] - peak);
  return peak + std::log(total);
}

void loss(Stream& /*stream*/, lks_type type, Buffer losses, Buffer logits, Buffer labels,
          int64_t rows, int64_t classes) {
  set_each(type, losses, rows, [&](auto, int64_t row) {
    const float* values = at<float>(logits) + row * classes;
    const double chosen = values[index_at(labels, row, classes)];
    return log_sum_exp(values, classes) - chosen;
  });
}

void loss_backward(Stream& /*stream*/, lks_type /*type*/, Buffer dlogits, Buffer logits,
                   Buffer labels, int64_t rows, int64_t classes, double factor) {
  for (int64_t row = 0; row < rows; ++row) {
    const float* values = at<float>(logits) + row * classes;
    const int64_t label = index_at(labels, row, classes);
    const double total = log_sum_exp(values, classes);
    for (int64_t i = 0; i < classes; ++i)
      at<float>(dlogits)[row * classes + i] =
          f32((std::exp(values[i] - total) - (i == label ? 1 : 0)) * factor);
  }
}

float unit(int64_t key, int64_t id, std::uint64_t counter, int64_t i) {
  return lks_unit_float(lks_philox(key, id, counter + i / 4).words[i % 4]);
}

void uniform(Stream& /*stream*/, lks_type type, Buffer y, int64_t count, double low, double high,
             int64_t key, int64_t id, int64_t counter) {
  set_each(type, y, count, [&](auto, int64_t i) {
    return std::min(f32(low) + unit(key, id, counter, i) * (f32(high) - f32(low)),
                    std::nextafter(f32(high), f32(low)));
  });
}

void normal(Stream& /*stream*/, lks_type type, Buffer y, int64_t count, double mean,
            double deviation, int64_t key, int64_t id, int64_t counter) {
  set_each(type, y, count, [&](auto, int64_t i) {
    const double radius = std::sqrt(-2 * std::log(1.0 - unit(key, id, counter, i - i % 2)));
    const double angle = 2 * std::numbers::pi * unit(key, id, counter, i - i % 2 + 1);
    return mean + deviation * radius * (i % 2 == 0 ? std::cos(angle) : std::sin(angle));
  });
}

void dropout(Stream& /*stream*/, lks_type type, Buffer y, Buffer x, int64_t count,
             double probability, int64_t key, int64_t id, int64_t counter) {
  set_each(type, y, count, [&](auto, int64_t i) {
    return unit(key, id, counter, i) < f32(probability)
               ? 0
               : at<float>(x)[i] * (1 / (1 - f32(probability)));
  });
}

void sgd(Stream& /*stream*/, lks_type /*type*/, Buffer weights, Buffer velocities, Buffer gradients,
         int64_t count, double rate, double momentum, double decay) {
  for (int64_t i = 0; i < count; ++i) {
    float& weight = at<float>(weights)[i];
    float& velocity = at<float>(velocities)[i];
    const float gradient = at<float>(gradients)[i];
    velocity =
        f32(momentum) * velocity + (f32(decay) != 0 ? gradient + f32(decay) * weight : gradient);
    weight -= f32(rate) * velocity;
  }
}

void adamw(Stream& /*stream*/, lks_type /*type*/, Buffer weights, Buffer firsts, Buffer seconds,
           Buffer gradients, int64_t count, double beta1, double beta2, double keep, double step,
           double correction, double epsilon) {
  for (int64_t i = 0; i < count; ++i) {
    float& first = at<float>(firsts)[i];
    float& second = at<float>(seconds)[i];
    const float gradient = at<float>(gradients)[i];
    first = f32(beta1) * first + f32(1 - beta1) * gradient;
    second = f32(beta2) * second + f32(1 - beta2) * (gradient * gradient);
    const float change = first / (std::sqrt(second) / f32(correction) + f32(epsilon));
    at<float>(weights)[i] = at<float>(weights)[i] * f32(keep) - f32(step) * change;
  }
}

}  // namespace

plugin::OperationList core_set() {
  using plugin::kAllTypes, plugin::kF32, plugin::kFloats, plugin::operation;
  static constexpr std::array kList{
      operation<fill>(LKS_OP_FILL, kAllTypes),
      operation<cast>(LKS_OP_CAST, kAllTypes),
      operation<gather_rows>(LKS_OP_GATHER_ROWS, kAllTypes),
      operation<binary<std::plus<>>>(LKS_OP_ADD, kFloats),
      operation<binary<std::minus<>>>(LKS_OP_SUBTRACT, kFloats),
      operation<binary<std::multiplies<>>>(LKS_OP_MULTIPLY, kFloats),
      operation<binary<std::divides<>>>(LKS_OP_DIVIDE, kFloats),
      operation<scale>(LKS_OP_SCALE, kFloats),
      operation<clamp>(LKS_OP_CLAMP, kFloats),
      operation<add_bias>(LKS_OP_ADD_BIAS, kFloats),
      operation<relu>(LKS_OP_RELU, kFloats),
      operation<relu_backward>(LKS_OP_RELU_BACKWARD, kFloats),
      operation<matmul>(LKS_OP_MATMUL, kF32),
      operation<sum>(LKS_OP_SUM, kFloats),
      operation<greatest<false>>(LKS_OP_MAX, kFloats),
      operation<greatest<true>>(LKS_OP_ARGMAX, kFloats),
      operation<loss>(LKS_OP_SOFTMAX_CROSS_ENTROPY, kF32),
      operation<loss_backward>(LKS_OP_SOFTMAX_CROSS_ENTROPY_BACKWARD, kF32),
      operation<uniform>(LKS_OP_UNIFORM, kF32),
      operation<normal>(LKS_OP_NORMAL, kF32),
      operation<dropout>(LKS_OP_DROPOUT, kF32),
      operation<sgd>(LKS_OP_SGD, kF32),
      operation<adamw>(LKS_OP_ADAMW, kF32),
  };
  return kList;
}

}  // namespace backend
