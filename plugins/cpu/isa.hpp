// The instruction sets that the backend has code for. All give the same bits.
#pragma once

#include <array>
#include <cstdint>

#include <lockstep/plugin/host.hpp>

namespace lockstep::cpu {

// Portable code uses only what every processor of the architecture has.
enum class Isa : std::uint8_t { portable, avx2, avx512 };

inline constexpr std::size_t kIsaCount = 3;

inline constexpr lks_option kIsaOption{
    sizeof(lks_option), LKS_OPTION_TEXT, "isa", "auto",
    "The widest instructions that it may use: auto, avx512, avx2 or portable"};

// Whether the processor has it, and the plugin was compiled for it.
[[nodiscard]] bool is_usable(Isa isa);

// The widest usable one within the option. Throws if the option names none.
[[nodiscard]] Isa chosen_isa(const plugin::Host& host);

}  // namespace lockstep::cpu

// The version of a function that Highway has compiled for a usable Isa.
#define LOCKSTEP_CPU_VERSION(function, isa)                                                 \
  std::array<decltype(&HWY_STATIC_DISPATCH(function)), kIsaCount>{                          \
      &HWY_STATIC_DISPATCH(function), HWY_CHOOSE_AVX2(function), HWY_CHOOSE_AVX3(function)} \
      .at(static_cast<std::size_t>(isa))
