// Arithmetic on single elements.
#include <functional>

#include "kernels/launch.cuh"

namespace lockstep::gpu {
namespace {

struct PassIfPositive {
  template <class T>
  __device__ T operator()(T gradient, T value) const {
    return value > 0 ? gradient : T{0};
  }
};

template <class T, class Function>
__global__ void binary_kernel(T* y, const T* a, const T* b, int64_t count) {
  for_each_index(count, [&](int64_t i) { y[i] = canonical(Function{}(a[i], b[i])); });
}

template <class T>
__global__ void scale_kernel(T* y, const T* x, int64_t count, T factor) {
  for_each_index(count, [&](int64_t i) { y[i] = canonical(x[i] * factor); });
}

template <class T>
__global__ void clamp_kernel(T* y, const T* x, int64_t count, T low, T high) {
  for_each_index(count, [&](int64_t i) {
    y[i] = canonical(x[i] < low ? low : x[i] > high ? high : x[i]);
  });
}

template <class T>
__global__ void relu_kernel(T* y, const T* x, int64_t count) {
  for_each_index(count, [&](int64_t i) { y[i] = canonical(x[i] < 0 ? T{0} : x[i]); });
}

template <class T>
__global__ void bias_kernel(T* y, const T* x, const T* bias, int64_t count, int64_t columns) {
  for_each_index(count, [&](int64_t i) { y[i] = canonical(x[i] + bias[i % columns]); });
}

template <class Function>
void binary(Stream& stream, lks_type type, Pointer y, Pointer a, Pointer b, int64_t count) {
  visit_float(
      type, [&]<class T>(T) { launch<binary_kernel<T, Function>>(stream, count, y, a, b, count); });
}

void scale(Stream& stream, lks_type type, Pointer y, Pointer x, int64_t count, double factor) {
  visit_float(type, [&]<class T>(T) {
    launch<scale_kernel<T>>(stream, count, y, x, count, static_cast<T>(factor));
  });
}

void clamp(Stream& stream, lks_type type, Pointer y, Pointer x, int64_t count, double low,
           double high) {
  visit_float(type, [&]<class T>(T) {
    launch<clamp_kernel<T>>(stream, count, y, x, count, static_cast<T>(low), static_cast<T>(high));
  });
}

void relu(Stream& stream, lks_type type, Pointer y, Pointer x, int64_t count) {
  visit_float(type, [&]<class T>(T) { launch<relu_kernel<T>>(stream, count, y, x, count); });
}

void add_bias(Stream& stream, lks_type type, Pointer y, Pointer x, Pointer bias, int64_t rows,
              int64_t columns) {
  const int64_t count = rows * columns;
  visit_float(
      type, [&]<class T>(T) { launch<bias_kernel<T>>(stream, count, y, x, bias, count, columns); });
}

}  // namespace

OperationList elementwise_operations() {
  static constexpr std::array kList{
      operation<binary<std::plus<>>>(LKS_OP_ADD, kFloats),
      operation<binary<std::minus<>>>(LKS_OP_SUBTRACT, kFloats),
      operation<binary<std::multiplies<>>>(LKS_OP_MULTIPLY, kFloats),
      operation<binary<std::divides<>>>(LKS_OP_DIVIDE, kFloats),
      operation<binary<PassIfPositive>>(LKS_OP_RELU_BACKWARD, kFloats),
      operation<scale>(LKS_OP_SCALE, kFloats),
      operation<clamp>(LKS_OP_CLAMP, kFloats),
      operation<relu>(LKS_OP_RELU, kFloats),
      operation<add_bias>(LKS_OP_ADD_BIAS, kFloats),
  };
  return kList;
}

}  // namespace lockstep::gpu
