#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include <lockstep/communicator.hpp>
#include <lockstep/detail/backend.hpp>
#include <lockstep/env.hpp>
#include <lockstep/plugin/error.hpp>

#include "membership.hpp"
#include "pulse.hpp"

namespace lockstep {
namespace {

using detail::Channel;
using detail::Membership;
using detail::StoreClient;

template <class Function>
void with_store_errors(const Function& function) {
  plugin::ErrorSlot error;
  if (plugin::guard(&error, function) != LKS_OK) throw Error(error, "");
}

// What each rank has for a key.
std::vector<std::string> exchange(StoreClient& store, const char* key, std::string_view own) {
  std::vector<std::string> all(store.settings().placement.world_size);
  with_store_errors([&] {
    store.put(key, own);
    for (int rank = 0; rank < std::ssize(all); ++rank) all[rank] = store.get(rank, key);
  });
  return all;
}

// The first rank whose value differs from that of rank 0, or 0.
std::size_t first_to_differ(const std::vector<std::string>& all) {
  return (std::ranges::find_if(all, [&](const std::string& value) { return value != all[0]; }) -
          all.begin()) %
         all.size();
}

void check_backends(const Runtime& runtime, StoreClient& store) {
  const auto backends = exchange(store, "backend", runtime.settings().backend);
  if (const std::size_t rank = first_to_differ(backends)) {
    throw Error(ErrorCode::invalid_setting,
                fmt::format("ranks disagree on the backend: rank 0 has {}, but rank {} has {}",
                            backends[0], rank, backends[rank]));
  }
}

// Divides the processors among the ranks that share any.
void divide_processors(const Runtime& runtime, StoreClient& store) {
  const std::vector<int> processors = detail::allowed_processors();
  std::string mask(processors.back() + 1, '0');
  for (const int processor : processors) mask[processor] = '1';
  const auto overlaps = [&](const std::string& theirs) {
    return std::ranges::any_of(processors, [&](std::size_t processor) {
      return processor < theirs.size() && theirs[processor] == '1';
    });
  };
  detail::share_processors(runtime, static_cast<int>(std::ranges::count_if(
                                        exchange(store, "processors", mask), overlaps)));
}

// Rank 0 says each thing once for an Env, however often it joins.
void warn_once(const Runtime& runtime, const std::string& message) {
  struct Said {
    explicit Said(const Runtime& /*runtime*/) {}
    mutable std::mutex mutex;
    mutable std::set<std::string> messages;  // Guarded by mutex.
  };
  if (runtime.settings().placement.rank != 0) return;
  const Said& said = detail::attachment<Said>(runtime);
  const std::scoped_lock lock(said.mutex);
  if (said.messages.insert(message).second) runtime.log(LogLevel::warning, message);
}

// Says which ranks share an accelerator, if any do.
std::optional<std::string> compare_accelerators(const Runtime& runtime, StoreClient& store) {
  const lks_device_info& device = runtime.device();
  if ((device.flags & LKS_DEVICE_ACCELERATOR) == 0) return std::nullopt;
  const auto names = exchange(store, "device", device.name);
  if (const std::size_t rank = first_to_differ(names)) {
    warn_once(
        runtime,
        fmt::format(
            "rank 0 has {}, but rank {} has {}. The bits may then depend on the number of ranks.",
            names[0], rank, names[rank]));
  }
  const auto uuids =
      exchange(store, "uuid", {reinterpret_cast<const char*>(device.uuid), sizeof(device.uuid)});
  std::map<std::string_view, std::size_t> holders;
  for (std::size_t rank = 0; rank < uuids.size(); ++rank) {
    const auto [holder, is_first] = holders.emplace(uuids[rank], rank);
    if (!is_first) return fmt::format("ranks {} and {} share one device", holder->second, rank);
  }
  return std::nullopt;
}

// The backend's own communicator. Null, on every rank, if collectives must go through the host.
std::unique_ptr<Channel> open_backend(const Runtime& runtime, StoreClient& store) {
  auto obstacle = compare_accelerators(runtime, store);
  if (!detail::tables_of(runtime).collectives) return nullptr;
  try {
    if (!obstacle) return std::make_unique<Channel>(runtime, store.settings(), store.table());
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unsupported || runtime.settings().backend == "cpu") throw;
    obstacle = error.what();
  }
  warn_once(runtime, fmt::format("collectives go through the host's memory, which is slower: {}",
                                 *obstacle));
  return nullptr;
}

// The listeners also keep the membership until the Env ends.
void follow_life_cycle(const std::shared_ptr<Membership>& membership) {
  const auto on = [&](std::string_view event, void (*action)(Membership&)) {
    membership->runtime().events()[event].listen(
        {"", [membership, action](const std::any&) { action(*membership); }});
  };
  on(kEnvClosing, [](Membership& self) {
    try {
      self.runtime().wait();
    } catch (const std::exception& error) {
      self.abort(error.what());
      throw;
    }
    self.meet();
  });
  on(kEnvStopped, [](Membership& self) { self.leave(); });
  on(kEnvAborted,
     [](Membership& self) { self.abort("its Env was aborted, by an exception or by abort()"); });
}

}  // namespace

std::shared_ptr<Membership> detail::join_group(const Runtime& runtime, std::vector<int> members) {
  check_usable(runtime);
  if (runtime.phase() != Phase::running)
    throw Error(ErrorCode::aborted, "cannot join the job: the Env has shut down");
  start_pulse(runtime);
  try {
    std::unique_ptr<StoreClient> store;
    with_store_errors([&] { store = std::make_unique<StoreClient>(runtime.settings(), members); });
    check_backends(runtime, *store);
    if (members.empty()) divide_processors(runtime, *store);
    auto membership = std::make_shared<Membership>(runtime, open_backend(runtime, *store), *store);
    follow_life_cycle(membership);
    return membership;
  } catch (const Error& error) {
    StoreClient::blame(runtime.settings(), error.rank());
    throw Error(error.code(), fmt::format("cannot join the job: {}", error.what()), error.rank());
  }
}

Communicator join(const Runtime& runtime) { return Communicator(detail::join_group(runtime, {})); }

}  // namespace lockstep
