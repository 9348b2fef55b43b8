// The arithmetic of the reducing collectives.
#pragma once

#include <cstddef>
#include <span>

#include <lockstep/collectives/tree_layout.hpp>
#include <lockstep/plugin/abi.h>

#include "isa.hpp"

namespace lockstep::cpu {

using collectives::Term;

class Combiner {
 public:
  Combiner(Isa isa, lks_type type, int reduction);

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
