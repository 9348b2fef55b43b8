// Keeps a stream busy. Work that comes too early shows only while earlier work is still running.
#pragma once

#include "check/fixture.hpp"

namespace lockstep::check {

class Backlog {
 public:
  explicit Backlog(const Fixture& fixture)
      : fixture_(fixture), first_(fixture.allocate(kBytes)), second_(fixture.allocate(kBytes)) {}

  void add_to(lks_stream* stream) const {
    for (int i = 0; i < 16; ++i)
      fixture_.copy(stream, {second_.get(), 0}, {first_.get(), 0}, kBytes);
  }

 private:
  static constexpr std::size_t kBytes = std::size_t{4} << 20U;

  const Fixture& fixture_;
  const Owned<lks_memory> first_;
  const Owned<lks_memory> second_;
};

}  // namespace lockstep::check
