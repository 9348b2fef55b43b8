#include <bit>
#include <limits>
#include <optional>

#include <lockstep/arithmetic.hpp>
#include <lockstep/creation.hpp>
#include <lockstep/detail/shard_products.hpp>

#include "checks.hpp"
#include "standard.hpp"

namespace lockstep {

using detail::Definition;
using detail::kInPlace;
using detail::refuse;
using detail::standard;

namespace {

constexpr Definition kAdd{LKS_OP_ADD};
constexpr Definition kSubtract{LKS_OP_SUBTRACT};
constexpr Definition kMultiply{LKS_OP_MULTIPLY};
constexpr Definition kDivide{LKS_OP_DIVIDE};
constexpr Definition kScale{LKS_OP_SCALE};
constexpr Definition kMatmul{LKS_OP_MATMUL};
constexpr Definition kMatmulMixed{LKS_OP_MATMUL_MIXED};
constexpr Definition kMatmulShards{LKS_OP_MATMUL_SHARDS};
constexpr Definition kClamp{LKS_OP_CLAMP};
constexpr Definition kSum{LKS_OP_SUM};
constexpr Definition kMax{LKS_OP_MAX};
constexpr Definition kArgmax{LKS_OP_ARGMAX};

Tensor combine(std::string_view call, const Operation& operation, const Tensor& a, const Tensor& b,
               Into y) {
  detail::check_alike(call, a, b);
  Tensor out = detail::result_like(call, y, a);
  operation(a.type(), {out, a, b, a.elements()}, kInPlace);
  return out;
}

template <const Definition& Defined>
Tensor reduce(std::string_view call, const Tensor& x, std::optional<int> axis, Into y) {
  const Shape& shape = x.shape();
  std::int64_t outer = 1;
  std::int64_t inner = 1;
  if (axis) {
    const int place = shape.place_of(*axis);
    outer = Shape(shape.sizes().first(place)).elements();
    inner = Shape(shape.sizes().subspan(place + 1)).elements();
  }
  const std::int64_t length = axis ? shape[*axis] : x.elements();
  if (length == 0 && &Defined != &kSum) refuse(call, "{} has no value to choose", describe(x));
  Tensor out = detail::result(call, y, x, axis ? shape.without(*axis) : Shape(),
                              &Defined == &kArgmax ? Type::i64 : x.type());
  standard<Defined>(x)(x.type(), {out, x, outer, length, inner});
  return out;
}

}  // namespace

Tensor add(const Tensor& a, const Tensor& b, Into y) {
  return combine("add", standard<kAdd>(a), a, b, y);
}

Tensor subtract(const Tensor& a, const Tensor& b, Into y) {
  return combine("subtract", standard<kSubtract>(a), a, b, y);
}

Tensor multiply(const Tensor& a, const Tensor& b, Into y) {
  return combine("multiply", standard<kMultiply>(a), a, b, y);
}

Tensor divide(const Tensor& a, const Tensor& b, Into y) {
  return combine("divide", standard<kDivide>(a), a, b, y);
}

Tensor scale(const Tensor& x, double factor, Into y) {
  Tensor out = detail::result_like("scale", y, x);
  standard<kScale>(x)(x.type(), {out, x, x.elements(), factor}, kInPlace);
  return out;
}

Tensor clamp(const Tensor& x, double low, double high, Into y) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  detail::check_range("clamp", "low", low, -kInfinity, kInfinity);
  detail::check_range("clamp", "high", high, low, kInfinity);
  Tensor out = detail::result_like("clamp", y, x);
  standard<kClamp>(x)(x.type(), {out, x, x.elements(), low, high}, kInPlace);
  return out;
}

Tensor matmul(const Tensor& a, const Tensor& b, Transpose transpose, Into y) {
  const bool flip_a = transpose == Transpose::a || transpose == Transpose::both;
  const bool flip_b = transpose == Transpose::b || transpose == Transpose::both;
  const auto refuse_operands = [&](std::string_view reason) {
    refuse("matmul", "cannot multiply {}{} by {}{}: {}", describe(a), flip_a ? " transposed" : "",
           describe(b), flip_b ? " transposed" : "", reason);
  };
  if (a.shape().axes() != 2 || b.shape().axes() != 2) refuse_operands("both must have two axes");
  if (a.type() != b.type()) refuse_operands("their types differ");
  const std::int64_t m = a.shape()[flip_a ? 1 : 0];
  const std::int64_t k = a.shape()[flip_a ? 0 : 1];
  const std::int64_t n = b.shape()[flip_b ? 0 : 1];
  if (b.shape()[flip_b ? 1 : 0] != k) refuse_operands("their inner sizes differ");
  const bool is_mixed = a.type() == Type::f16 || a.type() == Type::bf16;
  Tensor out = detail::result("matmul", y, a, {m, n}, is_mixed ? Type::f32 : a.type());
  const Operation& product = is_mixed ? standard<kMatmulMixed>(a) : standard<kMatmul>(a);
  if (is_mixed && !product.supports(a.type())) {
    standard<kMatmul>(a)(Type::f32,
                         {out, cast(a, Type::f32), cast(b, Type::f32), m, n, k, flip_a, flip_b});
  } else {
    product(a.type(), {out, a, b, m, n, k, flip_a, flip_b});
  }
  return out;
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the tree of the shards.
void detail::matmul_shards(const Tensor& a, const Tensor& b, std::int64_t shards, const Tensor& c) {
  const std::int64_t k = a.shape()[0] / shards;
  if (const Operation& fused = standard<kMatmulShards>(a); fused.supports(Type::f32))
    return fused(Type::f32, {c, a, b, c.shape()[0], c.shape()[1], k, shards});
  // Large products go subtree by subtree, so that few are there at once.
  constexpr std::size_t kMostBytes = std::size_t{16} << 20U;
  if (shards > 1 && c.buffer().size() > kMostBytes / shards) {
    const auto left = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(shards - 1));
    matmul_shards(a.slice(0, left * k), b.slice(0, left * k), left, c);
    const Tensor right = empty(c.runtime(), c.shape());
    matmul_shards(a.slice(left * k, shards * k), b.slice(left * k, shards * k), shards - left,
                  right);
    add(c, right, into(c));
    return;
  }
  const Tensor products =
      shards > 1 ? empty(c.runtime(), c.shape().prepend(shards)) : c.reshape(c.shape().prepend(1));
  for (std::int64_t shard = 0; shard < shards; ++shard) {
    matmul(a.slice(shard * k, (shard + 1) * k), b.slice(shard * k, (shard + 1) * k), Transpose::a,
           into(products[shard]));
  }
  if (shards > 1) sum(products, 0, into(c));
}

Tensor sum(const Tensor& x, Into y) { return reduce<kSum>("sum", x, std::nullopt, y); }
Tensor max(const Tensor& x, Into y) { return reduce<kMax>("max", x, std::nullopt, y); }
Tensor argmax(const Tensor& x, Into y) { return reduce<kArgmax>("argmax", x, std::nullopt, y); }
Tensor sum(const Tensor& x, int axis, Into y) { return reduce<kSum>("sum", x, axis, y); }
Tensor max(const Tensor& x, int axis, Into y) { return reduce<kMax>("max", x, axis, y); }
Tensor argmax(const Tensor& x, int axis, Into y) { return reduce<kArgmax>("argmax", x, axis, y); }

}  // namespace lockstep
