#include <fmt/format.h>
#include <fmt/ranges.h>

#include <atomic>
#include <cinttypes>
#include <filesystem>
#include <fstream>

#include <lockstep/creation.hpp>
#include <lockstep/detail/backend.hpp>
#include <lockstep/detail/digest.hpp>
#include <lockstep/detail/record.hpp>
#include <lockstep/detail/sharing.hpp>
#include <lockstep/detail/transaction.hpp>

namespace lockstep::detail {
namespace {

constexpr std::int64_t kData = -1;
constexpr std::size_t kNoteSize = 4;

std::atomic<std::uint64_t (*)(const Batch&)> digest_of_extras = nullptr;

struct LoopCount {
  explicit LoopCount(const Runtime& /*runtime*/) {}
  mutable std::atomic<std::int64_t> next = 0;
};

// A JSON list, with null where there is no digest.
std::string list_of(const std::map<std::int64_t, std::uint64_t>& digests, std::int64_t size) {
  std::vector<std::string> items(size, "null");
  for (const auto& [place, digest] : digests) items.at(place) = fmt::format("\"{:016x}\"", digest);
  return fmt::format("[{}]", fmt::join(items, ","));
}

}  // namespace

std::shared_ptr<Record> Record::open(const Communicator& world, std::vector<std::string> names,
                                     int shards) {
  if (world.runtime().settings().record.empty()) return nullptr;
  return std::shared_ptr<Record>(new Record(world, std::move(names), shards));
}

void Record::set_digest_of_extras(std::uint64_t (*digest)(const Batch&)) noexcept {
  digest_of_extras = digest;
}

Record::Record(Communicator world, std::vector<std::string> names, int shards)
    : world_(std::move(world)),
      path_(world_.runtime().settings().record),
      names_(std::move(names)),
      shards_(shards),
      loop_(attachment<LoopCount>(world_.runtime()).next++),
      file_(path_, "the record to " + path_) {
  for (const std::string& name : names_) places_.emplace(name, places_.size());
}

void Record::take_back_lines(std::int64_t step) const {
  std::error_code failure;
  if (!std::filesystem::exists(path_, failure)) return;
  if (!std::filesystem::is_regular_file(path_, failure)) fail("it is not a regular file");
  std::ifstream file(path_);
  std::uintmax_t kept = 0;
  for (std::array<char, 64> head{}; file.get(head.data(), head.size());) {
    std::int64_t loop = 0;
    std::int64_t its_step = 0;
    // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): neither can overflow.
    if (std::sscanf(head.data(), R"({"loop":%15)" SCNd64 R"(,"step":%15)" SCNd64 ",", &loop,
                    &its_step) != 2) {
      if (kept == 0) fail("that file exists and is no record. Remove it, or name another.");
      break;
    }
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
    if (file.eof() || std::pair(loop, its_step) >= std::pair(loop_, step)) break;
    kept = file.tellg();
  }
  std::filesystem::resize_file(path_, kept, failure);
  if (failure) fail(failure.message());
}

void Record::start(std::int64_t step) {
  has_started_ = true;
  transaction(world_, [&] {
    if (world_.rank() == 0) take_back_lines(step);
    file_.open(world_);
  });
  write(step, fmt::format(R"("format":1,"names":{},"weights":{})",
                          State(State::List(names_.begin(), names_.end())).json(),
                          list_of(weights_, std::ssize(names_))));
}

void Record::go_on_from(std::uintmax_t size) {
  has_started_ = true;
  file_.size = size;
}

bool Record::needs_weights() const { return world_.rank() == 0 || heals(world_); }

void Record::begin_step() {
  pass_ = 0;
  notes_.clear();
  data_.clear();
  gradients_.clear();
  weights_.clear();
}

void Record::note_data(int shard, std::uint64_t digest) {
  notes_.insert(notes_.end(), {kData, shard, 0, static_cast<std::int64_t>(digest)});
}

void Record::note_data(int shard, const Batch& batch) {
  const auto of_extras = digest_of_extras.load();
  std::uint64_t digest = batch.extra.has_value() && of_extras != nullptr ? of_extras(batch) : 0;
  for (const Tensor& part : {batch.inputs, batch.targets}) {
    if (part) digest = digest_of_tensor(part, digest);
  }
  note_data(shard, digest);
}

void Record::note_gradient(int shard, const std::string& name, std::uint64_t digest) {
  if (const auto place = places_.find(name); place != places_.end())
    notes_.insert(notes_.end(), {pass_, shard, place->second, static_cast<std::int64_t>(digest)});
}

void Record::note_weight(const std::string& name, std::uint64_t digest) {
  if (const auto place = places_.find(name); place != places_.end())
    weights_[place->second] = digest;
}

void Record::collect() {
  for (const State& each :
       gather_states(world_, tensor(world_.runtime(), std::exchange(notes_, {})))) {
    const auto notes = each.as<Tensor>().to_vector<std::int64_t>();
    for (std::size_t i = 0; i + kNoteSize <= notes.size(); i += kNoteSize) {
      (notes[i] == kData ? data_[notes[i + 1]] : gradients_[notes[i]][notes[i + 1]][notes[i + 2]]) =
          notes[i + 3];
    }
  }
}

void Record::end_step(std::int64_t step) {
  if (!needs_weights()) return;
  std::vector<std::string> passes;
  for (auto& [pass, by_shard] : gradients_) {
    std::vector<std::string> lists(shards_);
    for (int shard = 0; shard < shards_; ++shard)
      lists[shard] = list_of(by_shard[shard], std::ssize(names_));
    passes.push_back(fmt::format("[{}]", fmt::join(lists, ",")));
  }
  write(step, fmt::format(R"("data":{},"gradients":[{}],"weights":{})", list_of(data_, shards_),
                          fmt::join(passes, ","), list_of(weights_, std::ssize(names_))));
}

void Record::write(std::int64_t step, const std::string& members) {
  file_.append(world_, fmt::format("{{\"loop\":{},\"step\":{},{}}}\n", loop_, step, members));
}

void Record::fail(std::string_view cause) const {
  throw Error(ErrorCode::bad_file, fmt::format("cannot write the record to {}: {}", path_, cause));
}

}  // namespace lockstep::detail
