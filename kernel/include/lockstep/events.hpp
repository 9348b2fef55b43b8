// Named events with ordered, filtered listeners.
#pragma once

#include <any>
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// Decides whether a listener runs, from how many emissions it has been offered, this one included.
using Filter = std::function<bool(std::uint64_t call)>;

// Calls n, 2n, 3n and so on; and call n alone. n is above 0.
[[nodiscard]] Filter every(std::uint64_t n);
[[nodiscard]] Filter once(std::uint64_t n);

struct Listener {
  std::string name;  // The key of its saved state. Unless empty, it is added to errors.
  std::function<void(const std::any& payload)> function;
  Filter filter{};  // Empty for every call.
  int order = 0;    // Lower runs first; equals run in the order in which they were added.
};

// Any thread may call any method, also from a listener.
class Event {
 public:
  using ListenerId = std::uint64_t;

  explicit Event(std::string name) : name_(std::move(name)) {}

  // Both take effect from the next emission.
  ListenerId listen(Listener listener);
  void remove(ListenerId id);

  // Runs the listeners on this thread. One that throws ends the emission with an Error that names
  // it and has its exception nested.
  void emit(const std::any& payload = {});

  // Runs every listener whatever the others throw, and then throws the first such Error.
  void emit_to_all(const std::any& payload = {});

  [[nodiscard]] bool has_listeners() const noexcept { return heard_; }
  [[nodiscard]] std::uint64_t emissions() const noexcept { return emissions_; }

 private:
  friend class Events;
  struct Entry;
  using Entries = std::vector<std::shared_ptr<Entry>>;

  [[nodiscard]] std::shared_ptr<const Entries> entries() const;
  void replace(Entries entries);
  void offer(Entry& entry, const std::any& payload) const;

  const std::string name_;
  std::atomic<std::uint64_t> emissions_{0};
  std::atomic<bool> heard_{false};  // Whether there is a listener.
  mutable std::mutex mutex_;
  std::shared_ptr<const Entries> entries_ = std::make_shared<Entries>();  // Guarded by mutex_.
  ListenerId next_id_ = 1;                                                // Guarded by mutex_.
};

// A set of events. Any thread may call any method.
class Events {
 public:
  // The counts behind emissions() and the filters. Of listeners that share an event and a name,
  // only the first is saved and restored.
  struct Counts {
    std::uint64_t emissions = 0;
    std::map<std::string, std::uint64_t> listeners;

    friend bool operator==(const Counts&, const Counts&) = default;
  };
  using State = std::map<std::string, Counts>;

  // Makes the event at first use. The reference lasts as long as the set.
  Event& operator[](std::string_view name);

  [[nodiscard]] State save() const;

  // Sets the counts of the events, and of the present listeners, that the state names.
  void restore(const State& state);

  // Removes every listener.
  void clear();

 private:
  mutable std::mutex mutex_;
  std::map<std::string, Event, std::less<>> events_;  // Guarded by mutex_.
};

}  // namespace lockstep
