// Memory that instructions read and write.
//
// Thread safety: as for std::shared_ptr. Threads may share const calls; assigning needs the object
// alone.
#pragma once

#include <cstddef>
#include <memory>

namespace lockstep {

class Runtime;

namespace detail {
struct Allocation;
struct Internals;
}  // namespace detail

// A range of bytes in an allocation. Copies refer to the same bytes. The memory lives until its
// last Buffer is gone and its last instruction has finished, even if that is after the Env's end.
class Buffer {
 public:
  // Refers to nothing. Using it is an error.
  Buffer() = default;

  [[nodiscard]] explicit operator bool() const noexcept { return allocation_ != nullptr; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  // Where the range starts in its allocation.
  [[nodiscard]] std::size_t offset() const noexcept { return offset_; }

  [[nodiscard]] const Runtime& runtime() const;

  // Part of the range. It shares the dependencies of the whole allocation.
  [[nodiscard]] Buffer slice(std::size_t offset, std::size_t size) const;

  [[nodiscard]] bool overlaps(const Buffer& other) const noexcept {
    return allocation_ == other.allocation_ && size_ > 0 && other.size_ > 0 &&
           offset_ < other.offset_ + other.size_ && other.offset_ < offset_ + size_;
  }

  // Whether both are the same range of the same allocation.
  friend bool operator==(const Buffer&, const Buffer&) = default;

 private:
  friend struct detail::Internals;

  std::shared_ptr<detail::Allocation> allocation_;
  std::size_t offset_ = 0;
  std::size_t size_ = 0;
};

}  // namespace lockstep
