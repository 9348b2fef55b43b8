// A trainer's callbacks: their order, their calls, and their saved state.
#pragma once

#include <lockstep/callback.hpp>

namespace lockstep::detail {

// A built-in callback that never asks the trainer to stop or to suspend.
class PassiveCallback : public Callback {};

class Dispatcher {
 public:
  explicit Dispatcher(Trainer& trainer);

  // They run in the order in which they are added.
  void add(const NamedHook& hook);
  void add(const std::shared_ptr<Callback>& callback);

  [[nodiscard]] Event& operator[](TrainEvent event) const {
    return *by_number_.at(static_cast<std::size_t>(event));
  }

  void emit(TrainEvent event, const EventInfo::Parts& parts = {}) const;
  void emit_to_all(TrainEvent event, const EventInfo::Parts& parts = {}) const;

  // Whether a callback could ask to stop between a step's sum and its end.
  [[nodiscard]] bool may_ask_late() const { return may_ask_late_; }

  [[nodiscard]] State save();
  void load(const State& saved);

  // For a step that may be repeated: all counts, and the callbacks that see its shards before its
  // sum. Those are called again, and the others are not.
  struct Undo {
    Events::State counts;
    std::vector<std::pair<Callback*, State>> states;
  };
  [[nodiscard]] Undo prepare_undo(const Runtime& runtime);
  void undo(const Undo& before, const Runtime& runtime);

 private:
  struct Member {
    std::string name;
    std::shared_ptr<Callback> callback;                          // Null for a function.
    std::vector<std::pair<std::string, std::string>> listeners;  // Each hook's event and name.
    bool is_first;                                               // Of its name.
    bool sees_shards = false;
  };

  void add(const std::string& name, std::vector<Hook> hooks, std::shared_ptr<Callback> callback);
  void call_once_in_step(const TrainFunction& function, const EventInfo& info);
  void restore_filters(const Member& member);
  void warn_of_shared_names();

  Trainer& trainer_;
  Events events_;
  std::vector<Event*> by_number_;
  std::vector<Member> members_;
  State loaded_filters_;
  // Since prepare_undo, if that was for this step: each such call, and the default stream after it.
  std::int64_t undoable_step_ = -1;
  std::map<const TrainFunction*, RandomStream> called_;
  bool may_ask_late_ = false;
  std::size_t warned_ = 0;  // The members below this have been looked at.
};

}  // namespace lockstep::detail
