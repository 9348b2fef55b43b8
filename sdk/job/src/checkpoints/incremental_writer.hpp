// Writes a job's checkpoints so that tensors which do not change are on the disk only once.
//
// Those are in the base file, which is a hard link to a file of the checkpoint before. So each
// checkpoint is whole by itself, whichever others are deleted.
#pragma once

#include <optional>

#include <lockstep/detail/digest.hpp>

#include "checkpoints/checkpoint_format.hpp"

namespace lockstep::detail {

class IncrementalWriter {
 public:
  // Into `info.path`, an empty folder that will be renamed to `target`. All is synced on return.
  void write(const CheckpointInfo& info, const std::filesystem::path& target, Json state,
             HostTensors tensors);

 private:
  struct Look {
    Type type;
    Shape shape;
    Digest digest;

    bool operator==(const Look&) const = default;
  };

  using Looks = std::map<std::string, Look>;

  // A file of the latest checkpoint, which the next may link to.
  struct Candidate {
    std::filesystem::path path;
    std::filesystem::file_time_type written;
    TensorFile file;
    Looks looks;
  };

  [[nodiscard]] bool link_candidate(const std::filesystem::path& base) const;

  Looks latest_;
  std::optional<Candidate> candidate_;
};

}  // namespace lockstep::detail
