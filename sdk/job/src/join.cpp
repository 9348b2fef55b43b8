#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <string>

#include <lockstep/communicator.hpp>
#include <lockstep/detail/backend.hpp>
#include <lockstep/env.hpp>
#include <lockstep/plugin/error.hpp>

#include "membership.hpp"
#include "store_client.hpp"

namespace lockstep {
namespace {

using detail::Membership;
using detail::StoreClient;

template <class Function>
void with_store_errors(const Function& function) {
  plugin::ErrorSlot error;
  if (plugin::guard(&error, function) != LKS_OK) throw Error(error, "cannot join the job");
}

// Checks that all ranks have one backend, and divides the processors among those that share any.
void compare_ranks(const Runtime& runtime, StoreClient& store) {
  const Settings& settings = runtime.settings();
  const std::vector<int> processors = detail::allowed_processors();
  std::string mask(processors.back() + 1, '0');
  for (const int processor : processors) mask[processor] = '1';

  int sharing = 0;
  std::string mismatch;
  with_store_errors([&] {
    store.put("backend", settings.backend);
    store.put("processors", mask);
    for (int rank = 0; rank < settings.placement.world_size; ++rank) {
      if (const std::string& backend = store.get(rank, "backend"); backend != settings.backend) {
        mismatch = fmt::format("rank {} has {}, but rank {} has {}", settings.placement.rank,
                               settings.backend, rank, backend);
      }
      const std::string& theirs = store.get(rank, "processors");
      const auto is_theirs = [&](std::size_t processor) {
        return processor < theirs.size() && theirs[processor] == '1';
      };
      if (std::ranges::any_of(processors, is_theirs)) ++sharing;
    }
  });
  if (!mismatch.empty())
    throw Error(ErrorCode::invalid_setting, "ranks disagree on the backend: " + mismatch);
  detail::share_processors(runtime, sharing);
}

// The listeners also keep the membership until the Env ends.
void follow_life_cycle(const std::shared_ptr<Membership>& membership) {
  const auto on = [&](std::string_view event, void (*action)(Membership&)) {
    membership->runtime().events()[event].listen(
        {"communicator", [membership, action](const std::any&) { action(*membership); }});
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

Communicator join(const Runtime& runtime) {
  if (runtime.phase() != Phase::running)
    throw Error(ErrorCode::aborted, "cannot join the job: the Env has shut down");
  try {
    std::unique_ptr<StoreClient> store;
    with_store_errors([&] { store = std::make_unique<StoreClient>(runtime.settings()); });
    compare_ranks(runtime, *store);
    auto membership = std::make_shared<Membership>(runtime, store->table());
    follow_life_cycle(membership);
    return Communicator(std::move(membership));
  } catch (const Error& error) {
    StoreClient::blame(runtime.settings(), error.rank());
    throw;
  }
}

}  // namespace lockstep
