#include <lockstep/plugin/reduction.hpp>

#include "kernels/combine.hpp"
#include "kernels/launch.cuh"

namespace lockstep::gpu {
namespace {

constexpr int kSlots = static_cast<int>(kMostTerms);

// The tree for a stack machine: push each term, and then merge the top two so many times.
// NOLINTBEGIN(*-avoid-c-arrays): registers.
struct Program {
  const std::byte* terms[kSlots];
  int merges[kSlots];
  int size;
};

template <class T>
__device__ T merged(int reduction, T a, T b) {
  switch (reduction) {
    case LKS_SUM: return plugin::reduce<LKS_SUM>(a, b);
    case LKS_PRODUCT: return plugin::reduce<LKS_PRODUCT>(a, b);
    case LKS_MIN: return plugin::reduce<LKS_MIN>(a, b);
    default: return plugin::reduce<LKS_MAX>(a, b);
  }
}

// The whole stack moves at each step, since constant indices keep it in registers.
template <class T>
__global__ void combine_kernel(T* out, Program program, int reduction, int64_t count) {
  for_each_index(count, [&](int64_t i) {
    T stack[kSlots] = {};
    for (int term = 0; term < kSlots; ++term) {
      if (term >= program.size) break;
      for (int slot = kSlots - 1; slot > 0; --slot) stack[slot] = stack[slot - 1];
      stack[0] = reinterpret_cast<const T*>(program.terms[term])[i];
      for (int merge = 0; merge < program.merges[term]; ++merge) {
        stack[0] = merged(reduction, stack[1], stack[0]);
        for (int slot = 1; slot + 1 < kSlots; ++slot) stack[slot] = stack[slot + 1];
      }
    }
    out[i] = stack[0];
  });
}
// NOLINTEND(*-avoid-c-arrays)

// NOLINTNEXTLINE(misc-no-recursion): as deep as the tree.
void compile(Program& program, std::span<const Term> terms) {
  if (terms.size() == 1) {
    program.terms[program.size++] = terms[0].data;
    return;
  }
  const auto [left, right] = collectives::children_of(terms);
  compile(program, left);
  compile(program, right);
  ++program.merges[program.size - 1];
}

}  // namespace

void combine(Stream& stream, lks_type type, int reduction, std::byte* out,
             std::span<const Term> terms, std::size_t bytes) {
  Program program{};
  compile(program, terms);
  plugin::visit_type(type, [&]<class T>(T) {
    const auto count = static_cast<int64_t>(bytes / sizeof(T));
    launch<combine_kernel<T>>(stream, count, reinterpret_cast<T*>(out), program, reduction, count);
  });
}

}  // namespace lockstep::gpu
