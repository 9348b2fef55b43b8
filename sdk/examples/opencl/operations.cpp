#include "operations.hpp"

#include <array>
#include <cmath>

#include <lockstep/plugin/types.hpp>

#include "stream.hpp"

namespace opencl {
namespace {

using std::int64_t;
using Buffer = lks_buffer;

// Numbered as in kernels/elements.cl.
enum Function : int64_t { kAdd, kSubtract, kMultiply, kDivide, kPassIfPositive };

float f32(double value) { return static_cast<float>(value); }
std::string typed(const char* name, lks_type type) {
  return std::string(name) + (type == LKS_F32 ? "_float" : "_double");
}
int64_t size_of(lks_type type) { return static_cast<int64_t>(plugin::type_size(type)); }

void fill(Stream& stream, lks_type type, Buffer y, int64_t count, int64_t bits) {
  stream.launch("fill", count, y, size_of(type), bits);
}

void cast(Stream& stream, lks_type type, Buffer y, Buffer x, int64_t count, int64_t from) {
  stream.launch("cast", count, y, x, int64_t{type}, from);
}

void gather_rows(Stream& stream, lks_type type, Buffer y, Buffer table, Buffer indices,
                 int64_t count, int64_t rows, int64_t columns) {
  stream.launch("gather_rows", count, y, table, indices, rows, columns * size_of(type),
                stream.range_error());
}

template <Function Which>
void binary(Stream& stream, lks_type type, Buffer y, Buffer a, Buffer b, int64_t count) {
  stream.launch(typed("binary", type), count, y, a, b, int64_t{Which});
}

void scale(Stream& stream, lks_type type, Buffer y, Buffer x, int64_t count, double factor) {
  stream.launch(typed("scale", type), count, y, x, factor);
}

void clamp(Stream& stream, lks_type type, Buffer y, Buffer x, int64_t count, double low,
           double high) {
  stream.launch(typed("clamp", type), count, y, x, low, high);
}

void relu(Stream& stream, lks_type type, Buffer y, Buffer x, int64_t count) {
  clamp(stream, type, y, x, count, 0, INFINITY);
}

void add_bias(Stream& stream, lks_type type, Buffer y, Buffer x, Buffer bias, int64_t rows,
              int64_t columns) {
  stream.launch(typed("add_bias", type), rows * columns, y, x, bias, columns);
}

void matmul(Stream& stream, lks_type /*type*/, Buffer c, Buffer a, Buffer b, int64_t m, int64_t n,
            int64_t k, int64_t flip_a, int64_t flip_b) {
  constexpr int64_t kEdge = 8;  // Of a work item's tile, as in kernels/matmul.cl.
  stream.launch("matmul", (m + kEdge - 1) / kEdge * ((n + kEdge - 1) / kEdge), c, a, b, m, n, k,
                flip_a, flip_b);
}

void sum(Stream& stream, lks_type type, Buffer y, Buffer x, int64_t outer, int64_t length,
         int64_t inner) {
  stream.launch(typed("sum", type), outer * inner, y, x, length, inner);
}

template <int64_t GivesPlace>
void greatest(Stream& stream, lks_type type, Buffer y, Buffer x, int64_t outer, int64_t length,
              int64_t inner) {
  stream.launch(typed("greatest", type), outer * inner, y, x, length, inner, GivesPlace);
}

void loss(Stream& stream, lks_type /*type*/, Buffer losses, Buffer logits, Buffer labels,
          int64_t rows, int64_t classes) {
  stream.launch("loss", rows, losses, logits, labels, classes, stream.range_error());
}

void loss_backward(Stream& stream, lks_type /*type*/, Buffer dlogits, Buffer logits, Buffer labels,
                   int64_t rows, int64_t classes, double factor) {
  stream.launch("loss_backward", rows, dlogits, logits, labels, classes, f32(factor),
                stream.range_error());
}

void uniform(Stream& stream, lks_type /*type*/, Buffer y, int64_t count, double low, double high,
             int64_t key, int64_t id, int64_t counter) {
  stream.launch("draw_uniform", count, y, f32(low), f32(high), key, id, counter);
}

void normal(Stream& stream, lks_type /*type*/, Buffer y, int64_t count, double mean,
            double deviation, int64_t key, int64_t id, int64_t counter) {
  stream.launch("draw_normal", count, y, f32(mean), f32(deviation), key, id, counter);
}

void dropout(Stream& stream, lks_type /*type*/, Buffer y, Buffer x, int64_t count,
             double probability, int64_t key, int64_t id, int64_t counter) {
  stream.launch("dropout", count, y, x, f32(probability), key, id, counter);
}

void sgd(Stream& stream, lks_type /*type*/, Buffer weight, Buffer velocity, Buffer gradient,
         int64_t count, double rate, double momentum, double decay) {
  stream.launch("sgd", count, weight, velocity, gradient, f32(rate), f32(momentum), f32(decay));
}

void adamw(Stream& stream, lks_type /*type*/, Buffer weight, Buffer first, Buffer second,
           Buffer gradient, int64_t count, double beta1, double beta2, double keep, double step,
           double correction, double epsilon) {
  stream.launch("adamw", count, weight, first, second, gradient, f32(beta1), f32(1 - beta1),
                f32(beta2), f32(1 - beta2), f32(keep), f32(step), f32(correction), f32(epsilon));
}

}  // namespace

plugin::OperationList core_set() {
  using plugin::kAllTypes, plugin::kF32, plugin::kFloats, plugin::operation;
  static constexpr std::array kList{
      operation<fill>(LKS_OP_FILL, kAllTypes),
      operation<cast>(LKS_OP_CAST, kAllTypes),
      operation<gather_rows>(LKS_OP_GATHER_ROWS, kAllTypes),
      operation<binary<kAdd>>(LKS_OP_ADD, kFloats),
      operation<binary<kSubtract>>(LKS_OP_SUBTRACT, kFloats),
      operation<binary<kMultiply>>(LKS_OP_MULTIPLY, kFloats),
      operation<binary<kDivide>>(LKS_OP_DIVIDE, kFloats),
      operation<binary<kPassIfPositive>>(LKS_OP_RELU_BACKWARD, kFloats),
      operation<scale>(LKS_OP_SCALE, kFloats),
      operation<clamp>(LKS_OP_CLAMP, kFloats),
      operation<add_bias>(LKS_OP_ADD_BIAS, kFloats),
      operation<relu>(LKS_OP_RELU, kFloats),
      operation<matmul>(LKS_OP_MATMUL, kF32),
      operation<sum>(LKS_OP_SUM, kFloats),
      operation<greatest<0>>(LKS_OP_MAX, kFloats),
      operation<greatest<1>>(LKS_OP_ARGMAX, kFloats),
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

}  // namespace opencl
