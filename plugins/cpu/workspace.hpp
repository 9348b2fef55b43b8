// Memory for the length of one piece of work. It is kept between pieces, since the allocator would
// hand it back to Linux, and fresh pages cost more than a small product does.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <mutex>
#include <utility>
#include <vector>

namespace lockstep::cpu {

// Thread-safe. It holds as many blocks as were ever in use at once.
struct WorkspacePool {
  std::mutex mutex;
  std::list<std::vector<float>> unused;  // Guarded by mutex.
};

class Workspace {
 public:
  // For up to three parts of so many floats in all.
  Workspace(WorkspacePool& pool, std::size_t floats) : pool_(pool) {
    if (const std::scoped_lock lock(pool.mutex); !pool.unused.empty())
      own_.splice(own_.end(), pool.unused, pool.unused.begin());
    std::vector<float>& block = own_.empty() ? own_.emplace_back() : own_.front();
    if (block.size() < floats + 4 * kLine) block = std::vector<float>(floats + 4 * kLine);
    next_ = block.data() + -reinterpret_cast<std::uintptr_t>(block.data()) / sizeof(float) % kLine;
  }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() {
    if (own_.front().size() > kMostKept) return;
    const std::scoped_lock lock(pool_.mutex);
    pool_.unused.splice(pool_.unused.begin(), own_);
  }

  // The next part, which starts at a cache line.
  [[nodiscard]] float* take(std::size_t floats) {
    return std::exchange(next_, next_ + (floats + kLine - 1) / kLine * kLine);
  }

 private:
  static constexpr std::size_t kLine = 16;
  static constexpr std::size_t kMostKept = std::size_t{1} << 20U;

  WorkspacePool& pool_;
  std::list<std::vector<float>> own_;  // One block.
  float* next_;
};

}  // namespace lockstep::cpu
