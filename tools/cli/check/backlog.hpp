// Keeps a stream busy. Work that comes too early shows only while earlier work is still running.
#pragma once

#include "check/rig.hpp"

namespace lockstep::check {

class Backlog {
 public:
  explicit Backlog(const Rig& rig)
      : rig_(rig), first_(rig.allocate(kBytes)), second_(rig.allocate(kBytes)) {}

  void add_to(lks_stream* stream) const {
    for (int i = 0; i < 16; ++i) rig_.copy(stream, {second_.get(), 0}, {first_.get(), 0}, kBytes);
  }

 private:
  static constexpr std::size_t kBytes = std::size_t{4} << 20U;

  const Rig& rig_;
  const Owned<lks_memory> first_;
  const Owned<lks_memory> second_;
};

}  // namespace lockstep::check
