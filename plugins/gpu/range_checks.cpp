#include "range_checks.hpp"

#include <fmt/format.h>

#include <string>

namespace lockstep::gpu {
namespace {

constexpr std::size_t kRecords = 4096;  // In a block. One is enough for all but the largest graphs.

}  // namespace

RangeChecks::RangeChecks(const vendor::Context& context) : context_(context) { add_records(); }

RangeChecks::~RangeChecks() {
  const Scope scope(context_);
  for (void* block : blocks_) ignore(vendor::free_pinned(block));
}

void RangeChecks::add_records() {
  const Scope scope(context_);
  void* memory = nullptr;
  check(vendor::allocate_pinned(&memory, kRecords * sizeof(OutOfRange)), "cannot pin memory");
  blocks_.push_back(memory);
  for (std::size_t i = 0; i < kRecords; ++i) free_.push_back(static_cast<OutOfRange*>(memory) + i);
}

OutOfRange* RangeChecks::take() {
  const std::scoped_lock lock(mutex_);
  if (free_.empty()) add_records();
  OutOfRange* record = free_.back();
  free_.pop_back();
  record->place = -1;
  return record;
}

void RangeChecks::settle(std::vector<RangeCheck>& checks) {
  std::string message;
  const std::scoped_lock lock(mutex_);
  for (const auto& [record, subject, bound] : checks) {
    free_.push_back(record);
    if (record->place < 0 || !message.empty()) continue;
    message = subject == RangeCheck::Subject::label
                  ? fmt::format("label {} of row {} is out of range: there are {} classes",
                                record->value, record->place, bound)
                  : fmt::format("index {} at place {} is out of range: there are {} rows",
                                record->value, record->place, bound);
  }
  checks.clear();
  if (!message.empty()) throw plugin::Error(LKS_INVALID_ARGUMENT, message);
}

}  // namespace lockstep::gpu
