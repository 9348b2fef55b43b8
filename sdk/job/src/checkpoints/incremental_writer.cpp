#include "checkpoints/incremental_writer.hpp"

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

// For less, checkpoints that share nothing are worth more than the time that would be saved.
constexpr std::uint64_t kLeastBaseBytes = std::uint64_t{16} << 20U;

std::uint64_t bytes_in(const HostTensors& tensors) {
  std::uint64_t total = 0;
  for (const auto& [name, tensor] : tensors) total += tensor.bytes.size();
  return total;
}

}  // namespace

bool IncrementalWriter::link_candidate(const fs::path& base) const {
  if (!candidate_) return false;
  std::error_code failure;
  if (fs::last_write_time(candidate_->path, failure) != candidate_->written) return false;
  fs::create_hard_link(candidate_->path, base, failure);
  return !failure;
}

void IncrementalWriter::write(const CheckpointInfo& info, const fs::path& target, Json state,
                              HostTensors tensors) {
  Looks looks;
  if (bytes_in(tensors) >= kLeastBaseBytes) {
    for (const auto& [name, tensor] : tensors)
      looks.emplace(name, Look{tensor.type, tensor.shape, digest_of_bytes(tensor.bytes)});
  }
  const auto found_in = [&](const Looks& earlier) {
    HostTensors found;
    for (const auto& [name, look] : earlier) {
      if (looks.contains(name) && looks.at(name) == look) found.emplace(name, tensors.at(name));
    }
    return found;
  };
  const HostTensors unchanged = found_in(latest_);
  HostTensors in_base = candidate_ ? found_in(candidate_->looks) : HostTensors();

  // A base is written anew once half of it is out of date, or once much more has stopped changing.
  const std::uint64_t shared = bytes_in(in_base);
  const bool is_good = candidate_ &&
                       shared >= std::max(kLeastBaseBytes, candidate_->file.bytes / 2) &&
                       bytes_in(unchanged) < shared + kLeastBaseBytes;
  std::optional<Candidate> next;
  if (is_good && link_candidate(info.path / kBaseFile)) {
    next = candidate_;
  } else if (!is_good && bytes_in(unchanged) >= kLeastBaseBytes) {
    in_base = unchanged;
    next = Candidate{{}, {}, write_tensor_file(info.path / kBaseFile, in_base), looks};
    std::erase_if(next->looks, [&](const auto& entry) { return !in_base.contains(entry.first); });
  } else {
    in_base.clear();
  }

  std::erase_if(tensors, [&](const auto& entry) { return in_base.contains(entry.first); });
  const TensorFile own = write_tensor_file(info.path / kTensorFile, tensors);
  write_json(info, std::move(state), own, next ? std::optional(next->file) : std::nullopt);

  const char* name = next ? kBaseFile : kTensorFile;
  if (!next) next = Candidate{{}, {}, own, looks};
  next->path = target / name;
  next->written = fs::last_write_time(info.path / name);
  candidate_ = std::move(next);
  latest_ = std::move(looks);
}

}  // namespace lockstep::detail
