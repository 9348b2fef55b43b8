// With TEST_VECTORS set to avx2 or baseline, hides the wider instruction sets from the CPU plugin,
// which shares the Highway library with this preloaded one.
#include <hwy/targets.h>

#include <cstdlib>
#include <string_view>

namespace {

[[gnu::constructor]] void hide_wider_vectors() {
  const char* widest = std::getenv("TEST_VECTORS");
  if (widest == nullptr) return;
  // Better targets have lower bits.
  hwy::DisableTargets(HWY_AVX2 - 1 + (std::string_view(widest) == "baseline" ? HWY_AVX2 : 0));
}

}  // namespace
