// Every interleaving of a small job that heals. The coordinator is the launcher's own, and the
// ranks are models of agreement/transaction.cpp.
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>

#include "run/coordinator.hpp"

namespace lockstep::test {
namespace {

using cli::Coordinator;

// The poll is followed by the resize only if some rank knew of a change. A step's duty is its line.
enum Place : std::uint8_t { kFirstStep, kPoll, kResize, kSecondStep, kEnd };

enum class Phase : std::uint8_t { outside, joining, working, voting, reported, duty, ended, dead };

struct Rank {
  Phase phase = Phase::outside;
  detail::Generation generation{-1};
  int place = kFirstStep;
  std::int64_t committed = 0;
  std::int64_t entered = 0;  // The latest transaction that it has begun in this generation.
  std::int64_t voted = 0;
  bool holds = false;
  bool has_failed = false;  // In this generation.
  bool has_state = false;
  bool knew_of_change = false;
  bool is_resize_due = false;
  int kept_line = 0;

  friend auto operator<=>(const Rank&, const Rank&) = default;
};

struct World {
  Coordinator coordinator;
  std::vector<Rank> ranks;  // The last one is a replacement.
  int deaths_left;
  bool may_shrink;
  std::set<int> unnoticed{};  // Ranks that have ended, of which the launcher does not know yet.
  int printed = 0;

  friend auto operator<=>(const World&, const World&) = default;
};

class Explorer {
 public:
  explicit Explorer(bool has_barrier) : has_barrier_(has_barrier) {}

  // The first promise that is broken, or nothing.
  std::string explore(int ranks, int deaths, bool resizes) {
    World first{Coordinator(ranks, 9), std::vector<Rank>(ranks + (resizes ? 1 : 0)), deaths,
                resizes};
    for (int rank = 0; rank < ranks; ++rank)
      first.ranks[rank] = {
          .phase = Phase::joining, .generation = first.coordinator.generation(), .has_state = true};
    visit(first);
    while (!open_.empty() && violation_.empty()) {
      const World& world = *open_.back();
      open_.pop_back();
      if (!expand(world)) check_end(world);
    }
    return violation_;
  }

  [[nodiscard]] std::size_t states() const { return seen_.size(); }
  std::map<std::string, int> endings;

 private:
  using Change = std::function<void(World&, Rank&)>;

  void require(bool condition, const char* promise) {
    if (!condition && violation_.empty()) violation_ = promise;
  }

  void visit(World world) {
    world.coordinator.decide();
    if (const auto [place, is_new] = seen_.insert(std::move(world)); is_new)
      open_.push_back(&*place);
  }

  static bool is_member(const World& world, int id) {
    return std::ranges::count(world.coordinator.survivors(), id) > 0;
  }

  // False if nothing can happen but a fault or a request.
  bool expand(const World& world) {
    bool moves = false;
    for (int id = 0; id < std::ssize(world.ranks); ++id) {
      const auto fork = [&](const Change& change) {
        World next = world;
        change(next, next.ranks[id]);
        visit(std::move(next));
      };
      for (const Change& change : steps_of(world, id)) {
        fork(change);
        moves = true;
      }
      for (const Change& change : surprises_for(world, id)) fork(change);
    }
    return moves;
  }

  static std::vector<Change> surprises_for(const World& world, int id) {
    std::vector<Change> changes;
    const Rank& own = world.ranks[id];
    if (own.phase == Phase::ended || own.phase == Phase::dead) return changes;
    const bool is_known = is_member(world, id) || world.coordinator.joining.contains(id);
    if (!is_known && own.phase == Phase::outside)
      changes.emplace_back([id](World& next, Rank&) { next.coordinator.joining.insert(id); });
    if (is_known && world.deaths_left > 0) {
      changes.emplace_back([id](World& next, Rank& self) {
        --next.deaths_left;
        next.unnoticed.insert(id);
        self = {.phase = Phase::dead,
                .generation = self.generation,
                .entered = self.entered,
                .voted = self.voted,
                .knew_of_change = self.knew_of_change};
      });
    }
    if (world.may_shrink && id == 1 && is_member(world, id)) {
      changes.emplace_back([id](World& next, Rank&) {
        next.may_shrink = false;
        next.coordinator.leaving.insert(id);
      });
    }
    return changes;
  }

  std::vector<Change> steps_of(const World& world, int id) {
    const Rank& own = world.ranks[id];
    const Coordinator& coordinator = world.coordinator;
    if (world.unnoticed.contains(id))
      return {[id](World& next, Rank& self) { notice(next, self, id); }};
    if (own.phase == Phase::duty)
      return {[this, id](World& next, Rank& self) { do_duty(next, self, id); }};
    const bool is_waiting =
        own.phase == Phase::reported || (own.phase == Phase::outside && is_member(world, id));
    if (is_waiting && coordinator.generation().number > own.generation.number)
      return {[this, id](World& next, Rank& self) { enter(next, self, id); }};
    if (own.phase == Phase::reported && !coordinator.refusal().empty())
      return {[id](World& next, Rank& self) { end(next, self, id); }};
    if (own.phase < Phase::joining || own.phase > Phase::voting) return {};

    std::vector<Change> changes;
    const auto all = [&](const auto& condition) {
      return std::ranges::all_of(own.generation.members,
                                 [&](int peer) { return condition(world.ranks[peer]); });
    };
    const auto is_beside = [&](const Rank& peer) {
      return peer.generation.number == own.generation.number;
    };
    const std::int64_t number = own.committed + 1;
    if (own.phase == Phase::joining && all(is_beside))
      changes.emplace_back([id](World& next, Rank& self) { begin(next, self, id); });
    if (own.phase == Phase::working &&
        all([&](const Rank& peer) { return is_beside(peer) && peer.entered >= number; }))
      changes.emplace_back([this](World& next, Rank& self) { hold(next, self); });
    if (own.phase == Phase::voting && (!has_barrier_ || all([&](const Rank& peer) {
          return is_beside(peer) && peer.voted >= number;
        })))
      changes.emplace_back([this, id](World& next, Rank& self) {
        self.kept_line = 0;
        commit(next, self, id);
      });
    if (!all([&](const Rank& peer) {
          return peer.phase != Phase::dead && !(is_beside(peer) && peer.has_failed);
        }) ||
        (own.phase == Phase::joining &&
         !all([](const Rank& peer) { return peer.phase != Phase::ended; })))
      changes.emplace_back([id](World& next, Rank& self) {
        next.coordinator.report(id, {self.committed + (self.holds ? 1 : 0), false});
        self.has_failed = true;
        self.phase = Phase::reported;
      });
    return changes;
  }

  static void notice(World& world, const Rank& self, int id) {
    world.unnoticed.erase(id);
    world.coordinator.joining.erase(id);
    if (!is_member(world, id)) return;
    self.phase == Phase::dead ? world.coordinator.lose(id)
                              : world.coordinator.give_up("a rank has ended");
  }

  static void end(World& world, Rank& self, int id) {
    self.has_failed = self.place != kEnd;
    self.phase = Phase::ended;
    world.unnoticed.insert(id);
  }

  static void begin(World& world, Rank& self, int id) {
    if (self.place == kResize && self.generation.resized_at != self.committed + 1) {
      world.coordinator.report(id, {self.committed, true});
      self.phase = Phase::reported;
      return;
    }
    self.phase = Phase::working;
    self.entered = self.committed + 1;
    if (self.place == kPoll) self.knew_of_change = world.coordinator.has_changes();
  }

  void hold(World& world, Rank& self) {
    self.is_resize_due = false;
    for (const int id : self.generation.members) {
      const Rank& peer = world.ranks[id];
      if (peer.phase == Phase::dead) continue;
      require(peer.entered > self.entered || peer.committed > self.committed ||
                  peer.place == self.place,
              "ranks meet in different transactions");
      require(self.place == kResize || peer.has_state, "a rank works with no state");
    }
    if (self.place == kPoll)
      self.is_resize_due = std::ranges::any_of(
          self.generation.members, [&](int id) { return world.ranks[id].knew_of_change; });
    const Rank& first = world.ranks[self.generation.members.front()];
    if (self.place == kResize && !self.has_state) {
      require(first.phase == Phase::dead || first.has_state,
              "a newcomer gets its state from one that has none");
      self.has_state = true;
    }
    self.holds = true;
    self.voted = self.entered;
    self.phase = Phase::voting;
  }

  void commit(World& world, Rank& self, int id) {
    require(self.holds, "a rank commits a result that it does not hold");
    for (const int other : self.generation.members) {
      const Rank& peer = world.ranks[other];
      require(peer.phase == Phase::dead || peer.committed > self.committed || peer.holds,
              "a rank commits a result that a survivor lacks");
    }
    ++self.committed;
    self.holds = false;
    if (self.place == kFirstStep || self.place == kSecondStep) {
      self.phase = Phase::duty;
    } else {
      self.place += self.place == kPoll && !self.is_resize_due ? 2 : 1;
      go_on(world, self, id);
    }
  }

  static void go_on(World& world, Rank& self, int id) {
    if (self.place == kEnd) return end(world, self, id);
    self.phase = Phase::joining;
  }

  void print(World& world, int line) {
    require(line <= world.printed + 1, "a line is lost");
    world.printed = std::max(world.printed, line);
  }

  void do_duty(World& world, Rank& self, int id) {
    const int line = self.place == kFirstStep ? 1 : 2;
    if (self.generation.members.front() == id) {
      print(world, line);
    } else {
      self.kept_line = line;
    }
    ++self.place;
    go_on(world, self, id);
  }

  void enter(World& world, Rank& self, int id) {
    const detail::Generation& next = world.coordinator.generation();
    if (std::ranges::count(next.members, id) == 0) {
      self.phase = Phase::ended;
      return;
    }
    if (self.phase == Phase::outside) {
      self.place = kResize;
      self.committed = next.committed;
    }
    require(next.committed >= self.committed, "a transaction is taken back that was committed");
    self.generation = next;
    self.entered = self.voted = 0;
    self.has_failed = self.knew_of_change = false;
    if (next.members.front() == id) print(world, std::exchange(self.kept_line, 0));
    if (next.committed > self.committed) return commit(world, self, id);
    self.holds = false;
    self.phase = Phase::joining;
  }

  void check_end(const World& world) {
    bool has_succeeded = world.coordinator.lost().empty();
    for (const Rank& rank : world.ranks)
      require(rank.phase == Phase::outside || rank.phase >= Phase::ended, "a rank hangs");
    for (const int id : world.coordinator.survivors())
      has_succeeded &= world.ranks[id].place == kEnd;
    require(!has_succeeded || world.printed == 2, "the last line is lost");
    require(has_succeeded || !world.coordinator.lost().empty(),
            "it fails with no loss to restart for");
    ++endings[has_succeeded ? "success" : world.coordinator.refusal()];
  }

  const bool has_barrier_;
  std::set<World> seen_;
  std::vector<const World*> open_;
  std::string violation_;
};

TEST(HealingProtocol, HoldsInEveryInterleavingOfThreeRanksAndTwoDeaths) {
  Explorer explorer(true);
  EXPECT_EQ(explorer.explore(3, 2, false), "");
  EXPECT_GT(explorer.endings["success"], 0);
  EXPECT_EQ(explorer.endings.size(), 2);  // Or a rank dies when another has already ended.
  std::cout << explorer.states() << " states\n";
}

TEST(HealingProtocol, HoldsWhileRanksJoinAndLeave) {
  Explorer explorer(true);
  EXPECT_EQ(explorer.explore(2, 2, true), "");
  EXPECT_GT(explorer.endings["success"], 0);
  EXPECT_GT(explorer.endings["no rank that is left has the state"], 0);
  std::cout << explorer.states() << " states\n";
}

TEST(HealingProtocol, NeedsItsBarrier) {
  EXPECT_EQ(Explorer(false).explore(3, 1, false), "a rank commits a result that a survivor lacks");
}

}  // namespace
}  // namespace lockstep::test
