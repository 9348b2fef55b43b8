// Writes the file of the setting `record`, as docs/records.md describes it. It may change at any
// time.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include <lockstep/communicator.hpp>
#include <lockstep/dataset.hpp>
#include <lockstep/detail/log_file.hpp>

namespace lockstep::detail {

// One thread at a time. Each rank notes its own shards, and the weights if it needs_weights.
class Record {
 public:
  // Null unless the setting is there, on which all ranks must agree. Each Record of an Env is the
  // next loop of the file.
  [[nodiscard]] static std::shared_ptr<Record> open(const Communicator& world,
                                                    std::vector<std::string> names, int shards);

  // For a batch that has an `extra` of another language's.
  static void set_digest_of_extras(std::uint64_t (*digest)(const Batch&)) noexcept;

  // Before this loop's first step, with all the weights noted. It takes back the lines that an
  // earlier job has written from there on. All ranks call this together.
  [[nodiscard]] bool has_started() const { return has_started_; }
  void start(std::int64_t step);

  // A replacement starts from where a peer is.
  [[nodiscard]] std::uintmax_t size() const { return file_.size; }
  void go_on_from(std::uintmax_t size);

  [[nodiscard]] bool needs_weights() const;

  void begin_step();
  void note_data(int shard, std::uint64_t digest);
  void note_data(int shard, const Batch& batch);
  void note_gradient(int shard, const std::string& name, std::uint64_t digest);
  void note_weight(const std::string& name, std::uint64_t digest);

  // All ranks call this together, in the transaction in which they have noted their shards.
  void collect();
  void end_pass() { ++pass_; }
  void end_step(std::int64_t step);

 private:
  using Digests = std::map<std::int64_t, std::uint64_t>;

  Record(Communicator world, std::vector<std::string> names, int shards);

  void take_back_lines(std::int64_t step) const;
  void write(std::int64_t step, const std::string& members);
  [[noreturn]] void fail(std::string_view cause) const;

  const Communicator world_;
  const std::string path_;
  const std::vector<std::string> names_;
  std::map<std::string, std::int64_t> places_;  // In names_.
  const int shards_;
  const std::int64_t loop_;
  LogFile file_;
  bool has_started_ = false;

  std::int64_t pass_ = 0;
  std::vector<std::int64_t>
      notes_;     // Each is the pass, or -1 for data; the shard; the place; the digest.
  Digests data_;  // By shard.
  std::map<std::int64_t, std::map<std::int64_t, Digests>> gradients_;  // By pass, shard and place.
  Digests weights_;                                                    // By place.
};

}  // namespace lockstep::detail
