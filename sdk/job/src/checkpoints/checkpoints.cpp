// Protocol. A checkpoint is written and synced in the folder .draft, and then renamed. One that
// goes is renamed to .trash first. So whatever has a checkpoint's name was whole when it got that
// name.
#include <fmt/format.h>

#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <set>

#include <lockstep/checkpoints.hpp>
#include <lockstep/detail/sharing.hpp>

#include "checkpoints/checkpoint_format.hpp"
#include "files/atomic_file.hpp"
#include "files/folder_lock.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// The number rises with each save, since a step may be saved twice.
std::string name_of(std::int64_t number, std::int64_t step) {
  return fmt::format("{:06}-step-{}", number, step);
}

// The checkpoints by their numbers. `highest` also counts those that were set aside.
struct Contents {
  std::map<std::int64_t, fs::path> checkpoints;
  std::int64_t highest = 0;
};

Contents contents_of(const fs::path& folder) {
  Contents contents;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    std::int64_t number = 0;
    std::int64_t step = 0;
    // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): the name is made again.
    if (std::sscanf(path.filename().c_str(), "%15" SCNd64 "-step-%" SCNd64, &number, &step) != 2)
      continue;
    contents.highest = std::max(contents.highest, number);
    if (path.filename() == name_of(number, step)) contents.checkpoints.emplace(number, path);
  }
  return contents;
}

template <class Function>
auto in_folder(const fs::path& folder, const Function& function) {
  try {
    return function();
  } catch (const fs::filesystem_error& error) {
    throw Error(ErrorCode::bad_file, fmt::format("cannot use \"{}\" for checkpoints: {}",
                                                 folder.string(), error.code().message()));
  }
}

// Synced, so that a crash of the host cannot take the folder away with its checkpoints.
fs::path made(const fs::path& folder) {
  fs::path path;
  for (const fs::path& part : fs::absolute(folder)) {
    path /= part;
    if (!fs::is_directory(path) && fs::create_directory(path))
      detail::sync_folder(path.parent_path());
  }
  return fs::canonical(path);
}

}  // namespace

class CheckpointStore::Folder {
 public:
  Folder(const fs::path& given, Retention retention, Runtime runtime)
      : path(made(given)),
        lock_(path),
        retention_(retention),
        runtime_(std::move(runtime)),
        contents_(contents_of(path)) {
    fs::remove_all(path / ".draft");
    fs::remove_all(path / ".trash");
  }

  std::optional<Checkpoint> load_latest() {
    std::string causes;
    for (const auto& [number, place] : std::map<std::int64_t, fs::path, std::greater<>>(
             contents_.checkpoints.begin(), contents_.checkpoints.end())) {
      try {
        Checkpoint checkpoint = load_checkpoint(runtime_, place);
        if (!causes.empty())
          runtime_.log(LogLevel::warning, fmt::format("using {}, since what is newer is damaged:{}",
                                                      place.string(), causes));
        return checkpoint;
      } catch (const Error& error) {
        if (error.code() != ErrorCode::bad_file) throw;
        causes.append("\n  ").append(error.what());
        damaged_.insert(number);
      }
    }
    if (causes.empty()) return std::nullopt;
    throw Error(ErrorCode::bad_file,
                fmt::format("no checkpoint in {} is usable. To start afresh, move them away.{}",
                            path.string(), causes));
  }

  void save(std::int64_t step, const State& state, std::optional<double> score) {
    const fs::path draft = path / ".draft";
    const fs::path target = path / name_of(contents_.highest + 1, step);
    try {
      fs::create_directory(draft);
      detail::write_checkpoint({draft, step, score}, state);
      fs::rename(draft, target);
    } catch (...) {
      std::error_code ignored;
      fs::remove_all(draft, ignored);
      throw;
    }
    contents_.checkpoints.emplace(++contents_.highest, target);
    scores_.emplace(contents_.highest, score);
    detail::sync_folder(path);
    tidy();
  }

  const fs::path path;

 private:
  // The numbers of the best. Of equals, the earlier wins.
  std::set<std::int64_t> best() {
    std::vector<std::pair<double, std::int64_t>> ranking;
    for (const auto& [number, checkpoint] : contents_.checkpoints) {
      try {
        if (!scores_.contains(number))
          scores_.emplace(number, detail::read_checkpoint_info(checkpoint).score);
        if (const auto score = scores_[number]; score && !std::isnan(*score))
          ranking.emplace_back(-*score, number);
      } catch (const Error&) {
        damaged_.insert(number);  // It may be the best.
      }
    }
    std::ranges::sort(ranking);
    std::set<std::int64_t> numbers;
    for (std::int64_t i = 0; i < std::min(retention_.best, std::ssize(ranking)); ++i)
      numbers.insert(ranking[i].second);
    return numbers;
  }

  void set_damaged_aside() {
    for (const std::int64_t number : std::exchange(damaged_, {})) {
      const auto entry = contents_.checkpoints.extract(number);
      if (entry) fs::rename(entry.mapped(), entry.mapped().string() + ".damaged");
    }
  }

  void tidy() {
    contents_.checkpoints = contents_of(path).checkpoints;  // The user may have removed some.
    set_damaged_aside();
    const std::set<std::int64_t> kept = retention_.best > 0 ? best() : std::set<std::int64_t>();
    set_damaged_aside();
    std::int64_t newer = std::ssize(contents_.checkpoints);
    std::erase_if(contents_.checkpoints, [&](const auto& entry) {
      if (--newer < retention_.last || kept.contains(entry.first)) return false;
      fs::rename(entry.second, path / ".trash");
      fs::remove_all(path / ".trash");
      scores_.erase(entry.first);
      return true;
    });
  }

  const detail::FolderLock lock_;
  const Retention retention_;
  const Runtime runtime_;
  Contents contents_;
  std::map<std::int64_t, std::optional<double>> scores_;  // By number, as far as they are known.
  std::set<std::int64_t> damaged_;                        // To be renamed after the next save.
};

CheckpointStore::CheckpointStore(Communicator world, const fs::path& folder, Retention retention)
    : world_(std::move(world)), path_(folder) {
  if (retention.last < 1 || retention.best < 0) {
    throw Error(
        ErrorCode::invalid_setting,
        fmt::format("cannot keep the last {} and the best {} checkpoints: the least is 1 and 0",
                    retention.last, retention.best));
  }
  std::ignore = detail::on_rank_zero(world_, [&] {
    folder_ = in_folder(
        folder, [&] { return std::make_unique<Folder>(folder, retention, world_.runtime()); });
    return State();
  });
}

CheckpointStore::CheckpointStore(CheckpointStore&&) noexcept = default;
CheckpointStore& CheckpointStore::operator=(CheckpointStore&&) noexcept = default;
CheckpointStore::~CheckpointStore() = default;

std::optional<Checkpoint> CheckpointStore::load_latest() {
  const State found = detail::on_rank_zero(world_, [&]() -> State {
    const auto latest = folder_->load_latest();
    if (!latest) return {};
    return {{"name", latest->path.filename().string()},
            {"step", latest->step},
            {"state", latest->state},
            {"score", latest->score ? State(*latest->score) : State()}};
  });
  if (found.is_null()) return std::nullopt;
  Checkpoint checkpoint{
      {path_ / found.at("name").as<std::string>(), found.at("step").as<std::int64_t>()},
      found.at("state")};
  if (!found.at("score").is_null()) checkpoint.score = found.at("score").as<double>();
  return checkpoint;
}

void CheckpointStore::save(std::int64_t step, const State& state, std::optional<double> score) {
  if (folder_) in_folder(folder_->path, [&] { folder_->save(step, state, score); });
}

std::vector<CheckpointInfo> list_checkpoints(const fs::path& folder) {
  std::vector<CheckpointInfo> infos;
  for (const auto& [number, path] :
       in_folder(folder, [&] { return contents_of(folder); }).checkpoints) {
    try {
      infos.push_back(detail::read_checkpoint_info(path));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::bad_file) throw;
    }
  }
  return infos;
}

}  // namespace lockstep
