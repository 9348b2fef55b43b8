// Reads a process's place in its job from the variables of whichever launcher has started it.
#include <fmt/format.h>

#include <algorithm>

#include <lockstep/detail/config.hpp>
#include <lockstep/os/launcher.hpp>
#include <lockstep/os/text.hpp>

namespace lockstep::detail {
namespace {

constexpr int kMostRanks = 1 << 20;

int read(const char* key, const char* name, int lowest, int highest, int otherwise) {
  const Value value{key, os::variable(name), name};
  return value.text.empty() ? otherwise : static_cast<int>(value.integer(lowest, highest));
}

}  // namespace

Placement read_placement() {
  const os::Launcher launcher = os::read_launcher();
  if (launcher == os::Launcher::none) return {};
  const auto names = os::variables_of(launcher);
  Placement place;
  place.world_size = read("world_size", names.size, 1, kMostRanks, 1);
  if (place.world_size == 1 && !os::variable(names.size).empty()) return place;
  if (place.world_size > 1 && os::variable(names.rank).empty()) {
    throw Error(ErrorCode::invalid_setting,
                fmt::format("{} is set but {} is not. Start the job with `lockstep run`.",
                            names.size, names.rank));
  }
  place.rank = read("rank", names.rank, 0, place.world_size - 1, 0);
  const int here =
      std::clamp(os::local_size_under(launcher, place.world_size), 1, place.world_size);
  place.local_size = read("local_world_size", names.local_size, 1, place.world_size, here);
  place.local_rank =
      read("local_rank", names.local_rank, 0, place.local_size - 1, place.rank % place.local_size);
  return place;
}

}  // namespace lockstep::detail
