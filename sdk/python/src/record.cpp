// The record of a job's digests, for data and gradients that are Python's.
#include <nanobind/ndarray.h>

#include <lockstep/detail/digest.hpp>
#include <lockstep/detail/record.hpp>

#include "bridges.hpp"
#include "module.hpp"
#include "world.hpp"

namespace lockstep::python {

void bind_record(nb::module_& module) {
  using detail::Record;
  Record::set_digest_of_extras([](const Batch& batch) {
    const Locked gil;
    return nb::cast<std::uint64_t>(call_method(nb::module_::import_("lockstep._agreement"),
                                               "digest_of", batch_in_python(batch)));
  });
  nb::class_<Record>(module, "Record")
      .def_prop_ro("has_started", &Record::has_started)
      .def("start", &Record::start, Unlock())
      .def_prop_ro("size", &Record::size)
      .def("go_on_from", &Record::go_on_from)
      .def_prop_ro("needs_weights", &Record::needs_weights)
      .def("collect", &Record::collect, Unlock())
      .def("begin_step", &Record::begin_step)
      .def("note_data", nb::overload_cast<int, std::uint64_t>(&Record::note_data))
      .def("note_gradient", &Record::note_gradient)
      .def("note_weight", &Record::note_weight)
      .def("end_pass", &Record::end_pass)
      .def("end_step", &Record::end_step, Unlock());
  module.def(
      "open_record",
      [](std::vector<std::string> names, int shards) -> std::optional<std::shared_ptr<Record>> {
        auto record = Record::open(world(), std::move(names), shards);
        return record ? std::optional(std::move(record)) : std::nullopt;
      },
      Unlock());
  using Bytes = nb::ndarray<const std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  module.def("digest_of_bytes", [](const Bytes& bytes) {
    return detail::digest_of_bytes(std::as_bytes(std::span(bytes.data(), bytes.size())))[0];
  });
}

}  // namespace lockstep::python
