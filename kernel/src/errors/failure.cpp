#include "errors/failure.hpp"

#include <algorithm>
#include <utility>

namespace lockstep::detail {
namespace {

// An empty allocation has no byte to mark, so it is given one past its end. An empty slice of a
// larger one never reaches this class.
std::size_t end_of(std::size_t offset, std::size_t size) {
  return offset + std::max<std::size_t>(size, 1);
}

}  // namespace

FailurePtr FailureMarks::find(std::size_t offset, std::size_t size) const {
  const std::size_t end = end_of(offset, size);
  for (const Mark& mark : marks_) {
    if (mark.begin < end && offset < mark.end) return mark.failure;
  }
  return nullptr;
}

void FailureMarks::set(std::size_t offset, std::size_t size, const FailurePtr& failure) {
  const std::size_t end = end_of(offset, size);
  std::vector<Mark> kept;
  for (const Mark& mark : marks_) {
    if (mark.begin < offset) kept.push_back({mark.begin, std::min(mark.end, offset), mark.failure});
    if (mark.end > end) kept.push_back({std::max(mark.begin, end), mark.end, mark.failure});
  }
  if (failure) kept.push_back({offset, end, failure});
  marks_ = std::move(kept);
}

FailurePtr FailureLog::record(const std::string& instruction, const std::exception_ptr& cause) {
  const std::scoped_lock lock(mutex_);
  for (const FailurePtr& earlier : failures_) {
    if (earlier->error.cause() == cause) return earlier;
  }
  auto failure = std::make_shared<Failure>(InstructionError(instruction, cause));
  if (failures_.size() == kCapacity) {
    std::erase_if(failures_, [](const FailurePtr& earlier) { return earlier->seen.load(); });
  }
  if (failures_.size() < kCapacity) {
    failures_.push_back(failure);
  } else {
    if (!unlisted_) unlisted_ = std::make_shared<std::atomic<std::size_t>>(0);
    failure->unlisted = unlisted_;
    ++*unlisted_;
  }
  return failure;
}

std::vector<FailurePtr> FailureLog::take_unseen() {
  const std::scoped_lock lock(mutex_);
  std::vector<FailurePtr> unseen;
  for (const FailurePtr& failure : failures_) {
    if (!failure->seen.exchange(true)) unseen.push_back(failure);
  }
  if (const auto unlisted = std::exchange(unlisted_, nullptr); unlisted && *unlisted > 0) {
    const Error rest(ErrorCode::failed, std::to_string(*unlisted) + " more, too many to keep");
    unseen.push_back(
        std::make_shared<Failure>(InstructionError("others", std::make_exception_ptr(rest))));
  }
  return unseen;
}

}  // namespace lockstep::detail
