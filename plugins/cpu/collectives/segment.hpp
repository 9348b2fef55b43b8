// Memory that the ranks of one host share, and that shows which of them are alive.
//
// It is a memfd, so it has no name and cannot outlive the job. The host's first rank makes it, and
// the others open it through /proc. Each rank holds a lock on one byte of it, which Linux drops
// when the process ends, however it ends, and which a forked child does not inherit.
#pragma once

#include <unistd.h>

#include <cstddef>
#include <utility>

#include <lockstep/os/own_descriptor.hpp>
#include <lockstep/plugin/abi.h>

namespace lockstep::cpu {

class Segment {
 public:
  // Called by all ranks together. The bytes start as zeros, and cost nothing until touched.
  Segment(const lks_group& group, std::size_t bytes);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  [[nodiscard]] std::byte* data() const { return data_; }

  // For any other rank of this host.
  [[nodiscard]] bool is_alive(int rank) const;

 private:
  void create(const lks_group& group);
  void open(const lks_group& group);

  const std::size_t bytes_;
  os::OwnDescriptor file_;
  std::byte* data_ = nullptr;
};

}  // namespace lockstep::cpu
