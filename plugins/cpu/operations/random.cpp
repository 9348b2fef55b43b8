// Operations that draw on Philox.
#include <array>
#include <cmath>

#include <lockstep/plugin/elementary.h>
#include <lockstep/plugin/philox.h>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "operations/random.cpp"
#include <hwy/foreach_target.h>

#include "operations/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBatch = 1024;  // Values that are drawn at a time: a multiple of Philox's 4.

// Calls use(start, size, u) with the unit values u[0, size) of the elements from `start` on. u goes
// on to the end of the last block.
template <class Use>
void draw(const Stream& stream, int64_t count, std::uint64_t key, std::uint64_t id,
          std::uint64_t counter, const Use& use) {
  spread(stream.host(), count, kGrain / 4, [&](int64_t begin, int64_t end) {
    std::array<float, kBatch> units;
    for (int64_t start = begin; start < end; start += kBatch) {
      const int64_t size = std::min(kBatch, end - start);
      const std::uint64_t first = counter + start / 4;
      for (int64_t i = 0; i < (size + 3) / 4; ++i) {
        const lks_philox_block block = lks_philox(key, id, first + i);
        for (int word = 0; word < 4; ++word)
          units[4 * i + word] = lks_unit_float(block.words[word]);
      }
      use(start, size, units.data());
    }
  });
}

void uniform(Stream& stream, lks_type /*type*/, Pointer y, int64_t count, double low, double high,
             int64_t key, int64_t id, int64_t counter) {
  const auto lowest = static_cast<float>(low);
  const float width = static_cast<float>(high) - lowest;
  const float highest = std::nextafter(static_cast<float>(high), lowest);
  draw(stream, count, key, id, counter, [&](int64_t start, int64_t size, const float* units) {
    for_lanes<float>(0, size, [=](auto d, int64_t i) {
      const auto value =
          hn::Add(hn::Set(d, lowest), hn::Mul(hn::LoadU(d, units + i), hn::Set(d, width)));
      const auto is_below = hn::Lt(value, hn::Set(d, static_cast<float>(high)));
      store_result(hn::IfThenElse(is_below, value, hn::Set(d, highest)), d,
                   y.as<float>() + start + i);
    });
  });
}

void normal(Stream& stream, lks_type /*type*/, Pointer y, int64_t count, double mean,
            double deviation, int64_t key, int64_t id, int64_t counter) {
  const auto centre = static_cast<float>(mean);
  const auto width = static_cast<float>(deviation);
  draw(stream, count, key, id, counter, [=](int64_t start, int64_t size, const float* units) {
    std::array<float, kBatch> values;
    for (int64_t i = 0; i < (size + 1) / 2; ++i) {
      const float radius = std::sqrt(-2 * lks_log(1 - units[2 * i]));
      const float angle = 2 * units[2 * i + 1];
      values[2 * i] = plugin::canonical(centre + width * (radius * lks_cospi(angle)));
      values[2 * i + 1] = plugin::canonical(centre + width * (radius * lks_sinpi(angle)));
    }
    std::copy_n(values.data(), size, y.as<float>() + start);
  });
}

void dropout(Stream& stream, lks_type /*type*/, Pointer y, Pointer x, int64_t count,
             double probability, int64_t key, int64_t id, int64_t counter) {
  const auto threshold = static_cast<float>(probability);
  const float gain = threshold < 1 ? 1 / (1 - threshold) : 0;
  draw(stream, count, key, id, counter, [&](int64_t start, int64_t size, const float* units) {
    for_lanes<float>(0, size, [=](auto d, int64_t i) {
      const auto dropped = hn::Lt(hn::LoadU(d, units + i), hn::Set(d, threshold));
      const auto kept = hn::Mul(hn::LoadU(d, x.as<float>() + start + i), hn::Set(d, gain));
      store_result(hn::IfThenZeroElse(dropped, kept), d, y.as<float>() + start + i);
    });
  });
}

OperationList list() {
  static constexpr std::array kList{
      operation<uniform>(LKS_OP_UNIFORM, kF32),
      operation<normal>(LKS_OP_NORMAL, kF32),
      operation<dropout>(LKS_OP_DROPOUT, kF32),
  };
  return kList;
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

OperationList random_operations(Isa isa) { return LOCKSTEP_CPU_VERSION(list, isa)(); }

}  // namespace lockstep::cpu
#endif
