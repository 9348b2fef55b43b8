#include "collectives/combine.hpp"

#include <algorithm>
#include <array>
#include <type_traits>

#include <lockstep/plugin/reduction.hpp>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collectives/combine.cpp"
#include <hwy/foreach_target.h>
// Highway wants foreach_target.h first.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

template <int Reduction, class T>
void kernel(std::byte* out, const std::byte* a, const std::byte* b, std::size_t size) {
  auto* result = reinterpret_cast<T*>(out);
  const auto* left = reinterpret_cast<const T*>(a);
  const auto* right = reinterpret_cast<const T*>(b);
#pragma omp simd
  for (std::size_t i = 0; i < size / sizeof(T); ++i)
    result[i] = plugin::reduce<Reduction>(left[i], right[i]);
}

Combiner::Kernel kernel_of(lks_type type, int reduction) {
  return plugin::visit_type(type, [&]<class T>(T) {
    static constexpr std::array kKernels{kernel<LKS_SUM, T>, kernel<LKS_PRODUCT, T>,
                                         kernel<LKS_MIN, T>, kernel<LKS_MAX, T>};
    return kKernels.at(reduction);
  });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {
namespace {

// Partial results of this size stay in the first-level cache.
constexpr std::size_t kBlock = 4096;

}  // namespace

Combiner::Combiner(Isa isa, lks_type type, int reduction)
    : kernel_(LOCKSTEP_CPU_VERSION(kernel_of, isa)(type, reduction)) {}

void Combiner::operator()(std::byte* out, std::span<const Term> terms, std::size_t offset,
                          std::size_t size) const {
  if (terms.size() == 1) {
    if (out != terms[0].data + offset) std::copy_n(terms[0].data + offset, size, out);
  } else if (terms.size() == 2) {
    kernel_(out, terms[0].data + offset, terms[1].data + offset, size);
  } else {
    for (std::size_t done = 0; done < size; done += kBlock) {
      combine_block(out + done, terms, offset + done, std::min(kBlock, size - done));
    }
  }
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the tree.
void Combiner::combine_block(std::byte* out, std::span<const Term> terms, std::size_t offset,
                             std::size_t size) const {
  const auto children = collectives::children_of(terms);
  alignas(64) std::array<std::array<std::byte, kBlock>, 2> partial;
  std::array<const std::byte*, 2> operands{};
  for (std::size_t i = 0; i < 2; ++i) {
    if (children[i].size() > 1) combine_block(partial[i].data(), children[i], offset, size);
    operands[i] = children[i].size() > 1 ? partial[i].data() : children[i][0].data + offset;
  }
  kernel_(out, operands[0], operands[1], size);
}

}  // namespace lockstep::cpu
#endif
