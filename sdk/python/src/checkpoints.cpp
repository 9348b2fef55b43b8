// The store of checkpoints, and stopping on request.
#include <lockstep/checkpoints.hpp>
#include <lockstep/stop_request.hpp>

#include "module.hpp"
#include "states.hpp"
#include "world.hpp"

namespace lockstep::python {

void bind_checkpoints(nb::module_& module) {
  using Store = std::optional<CheckpointStore>;
  struct Closable {
    Store store;

    CheckpointStore& open() {
      if (!store) throw Error(ErrorCode::invalid_argument, "the CheckpointStore is closed");
      return *store;
    }
  };
  nb::class_<Closable>(module, "CheckpointStore")
      .def(
          "__init__",
          [](Closable* self, const std::filesystem::path& folder, std::int64_t last,
             std::int64_t best) {
            new (self) Closable{Store(std::in_place, world(), folder, Retention{last, best})};
          },
          Unlock())
      .def(
          "load_latest",
          [](Closable& self) -> nb::object {
            const auto latest = unlocked([&] { return self.open().load_latest(); });
            if (!latest) return nb::none();
            return nb::make_tuple(latest->path, latest->step, latest->score,
                                  value_of(latest->state));
          },
          nb::sig("def load_latest(self) -> tuple[pathlib.Path, int, float | None, Any] | None"))
      .def(
          "save",
          [](Closable& self, std::int64_t step, nb::handle value, std::optional<double> score,
             bool waits) {
            const State state = state_of(value);
            unlocked([&] {
              waits ? self.open().save(step, state, score)
                    : self.open().async_save(step, state, score);
            });
          },
          "step"_a, "state"_a.none(), "score"_a.none(), "waits"_a)
      .def(
          "has_lost_save", [](Closable& self) { return detail::has_lost_save(self.open()); },
          Unlock())
      .def("is_saving", [](Closable& self) { return self.open().is_saving(); })
      .def(
          "wait", [](Closable& self) { self.open().wait(); }, Unlock())
      .def(
          "close",
          [](Closable& self) {
            if (Store last = std::exchange(self.store, std::nullopt)) last->wait();
          },
          Unlock());

  struct Handlers {
    std::optional<StopRequest> request;

    StopRequest& open() {
      if (!request) throw Error(ErrorCode::invalid_argument, "the StopRequest is closed");
      return *request;
    }
  };
  nb::class_<Handlers>(module, "StopRequest")
      .def(
          "__init__",
          [](Handlers* self) {
            new (self) Handlers{std::optional<StopRequest>(std::in_place, world())};
          },
          Unlock())
      .def("request", [](Handlers& self) { self.open().request(); })
      .def(
          "is_agreed", [](Handlers& self) { return self.open().is_agreed(); }, Unlock())
      .def("close", [](Handlers& self) { self.request.reset(); }, Unlock());
}

}  // namespace lockstep::python
