// Loops over vectors. Highway includes this once for each instruction set, hence the guard.
#if defined(LOCKSTEP_CPU_LANES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_LANES_INL
#undef LOCKSTEP_CPU_LANES_INL
#else
#define LOCKSTEP_CPU_LANES_INL
#endif

#include <hwy/highway.h>

#include <limits>

#include "operations/operations.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// As plugin::canonical, for each lane.
template <class Vector>
HWY_INLINE Vector canonical(Vector values) {
  const hn::DFromV<Vector> d;
  const auto nan = hn::Set(d, std::numeric_limits<hn::TFromD<decltype(d)>>::quiet_NaN());
  return hn::IfThenElse(hn::Eq(values, values), values, nan);
}

// Writes values that an operation gives.
template <class D>
HWY_INLINE void store_result(hn::Vec<D> values, D d, hn::TFromD<D>* to) {
  hn::StoreU(canonical(values), d, to);
}

// Calls body(d, i) for the vector of tag d at element i: full ones, and then single lanes. The body
// is taken by value, so that no store can be thought to change what it has captured.
template <class T, class Body>
HWY_INLINE void for_lanes(int64_t begin, int64_t end, const Body body) {
  const hn::ScalableTag<T> full;
  const auto lanes = static_cast<int64_t>(hn::Lanes(full));
  int64_t i = begin;
  for (; i + lanes <= end; i += lanes) body(full, i);
  for (; i < end; ++i) body(hn::CappedTag<T, 1>(), i);
}

template <class T, class Body>
void spread_lanes(const Stream& stream, int64_t count, const Body& body) {
  spread(stream.host(), count, kGrain,
         [&](int64_t begin, int64_t end) { for_lanes<T>(begin, end, body); });
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
