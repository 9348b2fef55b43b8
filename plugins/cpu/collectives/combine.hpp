// The arithmetic of the reducing collectives.
#pragma once

#include <cstddef>
#include <span>

#include <lockstep/plugin/abi.h>
#include <lockstep/plugin/detail/tree_layout.hpp>

namespace lockstep::cpu {

using plugin::detail::Term;

class Combiner {
 public:
  Combiner(lks_type type, int reduction);

  // Combines the bytes [offset, offset + size) of the terms in the order of the shard tree. The
  // terms are in order and make up one subtree. `out` may be those very bytes of a term.
  void operator()(std::byte* out, std::span<const Term> terms, std::size_t offset,
                  std::size_t size) const;

  using Kernel = void (*)(std::byte* out, const std::byte* a, const std::byte* b, std::size_t size);

 private:
  void combine_block(std::byte* out, std::span<const Term> terms, std::size_t offset,
                     std::size_t size) const;

  Kernel kernel_;
};

}  // namespace lockstep::cpu
