#include "isa.hpp"

#include <fmt/format.h>
#include <hwy/targets.h>

namespace lockstep::cpu {

bool is_usable(Isa isa) {
  static const std::int64_t kTargets = hwy::SupportedTargets() & HWY_TARGETS;
  return isa == Isa::portable || (kTargets & (isa == Isa::avx2 ? HWY_AVX2 : HWY_AVX3)) != 0;
}

Isa chosen_isa(const plugin::Host& host) {
  const std::string_view name = host.option(kIsaOption.name);
  const bool allows_all = name == "auto" || name == "avx512";
  if (!allows_all && name != "avx2" && name != "portable") {
    throw plugin::Error(
        LKS_INVALID_SETTING,
        fmt::format(
            R"(the option cpu.isa (or LOCKSTEP_CPU_ISA) is "{}", but must be auto, avx512, avx2 or portable)",
            name));
  }
  if (allows_all && is_usable(Isa::avx512)) return Isa::avx512;
  return name != "portable" && is_usable(Isa::avx2) ? Isa::avx2 : Isa::portable;
}

}  // namespace lockstep::cpu
