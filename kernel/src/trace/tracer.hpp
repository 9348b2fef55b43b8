// Writes what an Env does as events of the Trace Event Format. docs/tracing.md has the tracks.
#pragma once

#include <array>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include <lockstep/os/backoff.hpp>
#include <lockstep/os/trace_file.hpp>
#include <lockstep/settings.hpp>

#include "graph/node.hpp"

namespace lockstep::detail {

// Thread-safe. Its memory is fixed, since events go to the file as they pile up.
class Tracer {
 public:
  using Time = Clock::time_point;

  Tracer(const std::string& path, const Settings& settings);
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer() { finish(); }

  // The writers of what a node reads, even those that have completed. Before it is linked.
  void note_causes(const Node& node) noexcept;

  void note_start(const Node& node) noexcept { slots_[slot_of(node.id)].start = Clock::now(); }

  // After each step of a collective.
  void note_step(const Node& node, Progress progress, Time began) noexcept;

  // This thread has computed a piece of another's instruction, from then until now.
  void note_help(Time start) noexcept;

  // Before the node's task is destroyed.
  void note_end(const Node& node) noexcept;

  // Of the caller's own, from then until now.
  void note_phase(std::string_view name, Time start) noexcept;

  void note_threads(int threads) noexcept;

  // When the Env ends. Writes what it has, and ends its thread.
  void finish() noexcept;

 private:
  // Each belongs to whoever owns the node.
  struct Slot {
    std::vector<NodeId> causes;
    Time start;
    Time waiting_since;
    Time waiting_until;
    Clock::duration busy{};
    int track = 0;
  };

  struct Place {
    NodeId id = 0;
    int track = 0;
    Time time;
  };

  // These need the lock.
  [[nodiscard]] int track(const std::string& name);
  [[nodiscard]] int track_of_this_thread();
  void write(char kind, int on_track, Time time, std::string_view rest);
  void write_span(int on_track, std::string_view category, std::string_view name, Time start,
                  Time end, std::string_view more = "");
  void write_arrows(const Node& node, Place from_here, Time end);
  void write_out(bool is_due);

  const Settings& settings_;
  os::TraceFile& file_;
  const Time origin_;
  std::array<Slot, kSlots> slots_;

  std::mutex mutex_;  // Guards the rest.
  std::string text_;
  bool has_given_up_ = false;
  std::map<std::string, int> tracks_;
  std::map<std::thread::id, int> threads_;
  int workers_ = 0;
  std::vector<bool> busy_collectives_;
  std::array<Time, kStreamCount> stream_ends_{};
  std::array<Place, 16 * kSlots> ends_;  // Of the latest instructions.

  std::jthread flusher_;  // So that a job that hangs has its trace. Last, since it uses the rest.
};

}  // namespace lockstep::detail
