#include <fmt/format.h>

#include <algorithm>
#include <exception>
#include <utility>

#include <lockstep/error.hpp>
#include <lockstep/events.hpp>

namespace lockstep {
namespace {

void check_call_number(std::uint64_t n) {
  if (n == 0) throw Error(ErrorCode::invalid_argument, "a filter counts calls from 1, not 0");
}

}  // namespace

Filter every(std::uint64_t n) {
  check_call_number(n);
  return [n](std::uint64_t call) { return call % n == 0; };
}

Filter once(std::uint64_t n) {
  check_call_number(n);
  return [n](std::uint64_t call) { return call == n; };
}

struct Event::Entry {
  Listener listener;
  ListenerId id = 0;
  std::atomic<std::uint64_t> calls{0};
};

Event::ListenerId Event::listen(Listener listener) {
  if (!listener.function) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format(R"(listener "{}" of "{}" has no function)", listener.name, name_));
  }
  const auto entry = std::make_shared<Entry>();
  entry->listener = std::move(listener);
  const std::scoped_lock lock(mutex_);
  entry->id = next_id_++;
  Entries entries = *entries_;
  const auto order = [](const auto& other) { return other->listener.order; };
  entries.insert(std::ranges::upper_bound(entries, order(entry), {}, order), entry);
  replace(std::move(entries));
  return entry->id;
}

void Event::remove(ListenerId id) {
  const auto keep = entries();  // So that the listener's destructor runs outside the lock.
  const std::scoped_lock lock(mutex_);
  Entries entries = *entries_;
  std::erase_if(entries, [id](const auto& entry) { return entry->id == id; });
  replace(std::move(entries));
}

void Event::emit(const std::any& payload) {
  ++emissions_;
  if (!heard_) return;
  const auto listeners = entries();
  for (const auto& entry : *listeners) offer(*entry, payload);
}

void Event::emit_to_all(const std::any& payload) {
  ++emissions_;
  std::exception_ptr first;
  const auto listeners = entries();
  for (const auto& entry : *listeners) {
    try {
      offer(*entry, payload);
    } catch (...) {
      if (!first) first = std::current_exception();
    }
  }
  if (first) std::rethrow_exception(first);
}

std::shared_ptr<const Event::Entries> Event::entries() const {
  const std::scoped_lock lock(mutex_);
  return entries_;
}

void Event::replace(Entries entries) {
  entries_ = std::make_shared<const Entries>(std::move(entries));
  heard_ = !entries_->empty();
}

void Event::offer(Entry& entry, const std::any& payload) const {
  const Listener& listener = entry.listener;
  try {
    const std::uint64_t call = ++entry.calls;
    if (!listener.filter || listener.filter(call)) listener.function(payload);
  } catch (...) {
    if (listener.name.empty()) throw;
    const Error cause = as_error(std::current_exception());
    std::throw_with_nested(Error(
        cause.code(),
        fmt::format(R"(callback "{}" of "{}" failed: {})", listener.name, name_, cause.what()),
        cause.rank()));
  }
}

Event& Events::operator[](std::string_view name) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = events_.find(name); found != events_.end()) return found->second;
  return events_.try_emplace(std::string(name), std::string(name)).first->second;
}

Events::State Events::save() const {
  const std::scoped_lock lock(mutex_);
  State state;
  for (const auto& [name, event] : events_) {
    Counts& counts = state[name];
    counts.emissions = event.emissions();
    const auto listeners = event.entries();
    for (const auto& entry : *listeners)
      counts.listeners.emplace(entry->listener.name, entry->calls);
  }
  return state;
}

void Events::restore(const State& state) {
  for (const auto& [name, counts] : state) {
    Event& event = (*this)[name];
    event.emissions_ = counts.emissions;
    auto unclaimed = counts.listeners;
    const auto listeners = event.entries();
    for (const auto& entry : *listeners) {
      if (const auto saved = unclaimed.extract(entry->listener.name)) entry->calls = saved.mapped();
    }
  }
}

void Events::clear() {
  std::vector<std::shared_ptr<const Event::Entries>> removed;  // Destroyed outside the locks.
  const std::scoped_lock lock(mutex_);
  for (auto& [name, event] : events_) {
    const std::scoped_lock event_lock(event.mutex_);
    removed.push_back(event.entries_);
    event.replace({});
  }
}

}  // namespace lockstep
