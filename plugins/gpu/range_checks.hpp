// How a kernel reports an index out of range, without a wait and without losing the device.
//
// Each launch that could find one gets a record in pinned memory. The stream's next event takes the
// record over, and reads it once the event is complete.
#pragma once

#include <cstdint>
#include <mutex>
#include <vector>

#include "errors.hpp"

namespace lockstep::gpu {

struct OutOfRange {
  std::int64_t place;  // Of the first such index, or -1.
  std::int64_t value;
};

struct RangeCheck {
  enum class Subject : std::uint8_t { index, label };

  OutOfRange* record;
  Subject subject;
  std::int64_t bound;
};

// Thread-safe.
class RangeChecks {
 public:
  explicit RangeChecks(const vendor::Context& context);
  RangeChecks(const RangeChecks&) = delete;
  RangeChecks& operator=(const RangeChecks&) = delete;
  ~RangeChecks();

  [[nodiscard]] OutOfRange* take();

  // Gives the records back and empties the list. Throws if a kernel has filled one.
  void settle(std::vector<RangeCheck>& checks);

 private:
  void add_records();

  const vendor::Context context_;
  std::mutex mutex_;  // Guards the rest.
  std::vector<void*> blocks_;
  std::vector<OutOfRange*> free_;
};

}  // namespace lockstep::gpu
