// What remains of a failed instruction: marks on the bytes that it wrote, and a line in a log.
#pragma once

#include <atomic>
#include <cstddef>
#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include <lockstep/error.hpp>

namespace lockstep::detail {

struct Failure {
  explicit Failure(InstructionError what) : error(std::move(what)) {}

  [[noreturn]] void raise() {
    if (!seen.exchange(true) && unlisted) --*unlisted;
    // NOLINTNEXTLINE(*-throw-by-value-catch-by-reference,*-exception-copy-constructor-throws)
    throw error;  // Each waiter gets its own copy.
  }

  const InstructionError error;
  std::atomic<bool> seen{false};
  std::shared_ptr<std::atomic<std::size_t>> unlisted;  // Counts it, if the log was full.
};

using FailurePtr = std::shared_ptr<Failure>;

// The failed byte ranges of one allocation. It needs no lock: only an instruction that writes the
// allocation changes it, and dependencies keep all others away meanwhile.
class FailureMarks {
 public:
  [[nodiscard]] bool empty() const noexcept { return marks_.empty(); }

  // A failure within the range, or null.
  [[nodiscard]] FailurePtr find(std::size_t offset, std::size_t size) const;

  // Marks the range with the failure, or clears it if that is null.
  void set(std::size_t offset, std::size_t size, const FailurePtr& failure);

 private:
  struct Mark {
    std::size_t begin;
    std::size_t end;
    FailurePtr failure;
  };

  std::vector<Mark> marks_;  // They do not overlap.
};

// Keeps failures until somebody has seen them. Thread-safe, and bounded in size.
class FailureLog {
 public:
  // Instructions that throw the very same exception share the first one's failure.
  [[nodiscard]] FailurePtr record(const std::string& instruction, const std::exception_ptr& cause);

  // The failures that nobody has seen, oldest first, which now count as seen.
  [[nodiscard]] std::vector<FailurePtr> take_unseen();

 private:
  static constexpr std::size_t kCapacity = 64;

  std::mutex mutex_;
  std::vector<FailurePtr> failures_;                    // Guarded by mutex_.
  std::shared_ptr<std::atomic<std::size_t>> unlisted_;  // Likewise.
};

}  // namespace lockstep::detail
