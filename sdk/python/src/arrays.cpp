#include "arrays.hpp"

#include <fmt/format.h>
#include <nanobind/ndarray.h>

#include <array>
#include <map>

#include <lockstep/creation.hpp>
#include <lockstep/detail/backend.hpp>
#include <lockstep/detail/native.hpp>

#include "environment.hpp"
#include "errors.hpp"
#include "tensors.hpp"

namespace lockstep::python {
namespace {

using Code = nb::dlpack::dtype_code;
using DlDevice = std::pair<int, int>;

constexpr std::array<std::pair<Type, Code>, 7> kDlpackCodes{{{Type::f32, Code::Float},
                                                             {Type::f64, Code::Float},
                                                             {Type::f16, Code::Float},
                                                             {Type::bf16, Code::Bfloat},
                                                             {Type::i32, Code::Int},
                                                             {Type::i64, Code::Int},
                                                             {Type::u8, Code::UInt}}};

nb::dlpack::dtype dtype_of(Type type) {
  const Code code = std::ranges::find(kDlpackCodes, type, &std::pair<Type, Code>::first)->second;
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(size_of(type) * 8), 1};
}

template <class Array>
Type type_in(const Array& array) {
  for (const auto& [type, code] : kDlpackCodes) {
    if (dtype_of(type) == array.dtype()) return type;
  }
  throw nb::buffer_error("a tensor holds only f32, f64, f16, bf16, i32, i64 or u8");
}

template <class Array>
Shape shape_in(const Array& array) {
  return Shape(std::span(array.shape_ptr(), array.ndim()));
}

template <class... Traits>
nb::object array_of(void* address, const Shape& shape, Type type, nb::handle owner,
                    DlDevice device = {nb::device::cpu::value, 0}) {
  const std::vector<std::size_t> sizes(shape.sizes().begin(), shape.sizes().end());
  nb::object array = nb::ndarray<Traits...>(address, sizes.size(), sizes.data(), owner, nullptr,
                                            dtype_of(type), device.first, device.second)
                         .cast(nb::rv_policy::reference);
  if (!array) throw PythonError::fetch();
  return array;
}

// "cuda" or "hip", or empty.
std::string_view native_api() {
  const auto& native = detail::tables_of(runtime()).native;
  return native ? native->api : "";
}

DlDevice dlpack_device() {
  const int number = runtime().settings().device;
  if (native_api() == "cuda") return {nb::device::cuda::value, number};
  if (native_api() == "hip") return {nb::device::rocm::value, number};
  if ((runtime().device().flags & LKS_DEVICE_HOST_ADDRESSABLE) != 0)
    return {nb::device::cpu::value, 0};
  throw nb::buffer_error(fmt::format("the {} backend's memory cannot be shared, only copied",
                                     runtime().settings().backend)
                             .c_str());
}

bool is_gpu() { return dlpack_device().first != nb::device::cpu::value; }

// NOLINTNEXTLINE(performance-no-int-to-ptr): DLPack gives a stream as a number.
void* stream_at(std::uintptr_t address) { return reinterpret_cast<void*>(address); }

// The buffers that have been shared, by address, so that memory which comes back, or comes twice,
// keeps its dependencies. Guarded by the GIL.
class SharedBuffers {
 public:
  void add(const void* address, const Buffer& buffer) {
    if (buffer.size() == 0 || find(address, buffer.size())) return;
    if (buffers_.size() >= next_sweep_) {
      std::erase_if(buffers_, [](const auto& entry) { return !entry.second.lock(); });
      next_sweep_ = 2 * buffers_.size() + 64;
    }
    const auto start = reinterpret_cast<std::uintptr_t>(address);
    buffers_.insert_or_assign(start, detail::WeakBuffer(buffer));
  }

  [[nodiscard]] Buffer find(const void* address, std::size_t bytes) const {
    const auto wanted = reinterpret_cast<std::uintptr_t>(address);
    for (auto entry = std::reverse_iterator(buffers_.upper_bound(wanted)); entry != buffers_.rend();
         ++entry) {
      const Buffer buffer = entry->second.lock();
      const std::size_t offset = wanted - entry->first;
      if (buffer && offset + bytes <= buffer.size()) return buffer.slice(offset, bytes);
      if (buffer && buffer.offset() == 0) break;  // No other allocation reaches beyond this one.
    }
    return {};
  }

 private:
  std::map<std::uintptr_t, detail::WeakBuffer> buffers_;
  std::size_t next_sweep_ = 0;
};
SharedBuffers& shared_buffers = *new SharedBuffers;

// Waits for the instructions that read them too, since whoever gets them may write.
void wait_for_all_uses(std::span<const Buffer> buffers) {
  std::vector<Use> uses;
  for (const Buffer& buffer : buffers) uses.push_back({&buffer, Access::order});
  auto nothing = [](const detail::Context&) {};
  detail::submit(runtime(), {"share", detail::Lane::host, uses, detail::task_of(nothing)});
  for (const Buffer& buffer : buffers) runtime().wait(buffer);
}

std::vector<Buffer> buffers_of(const std::vector<Tensor>& tensors) {
  std::vector<Buffer> buffers(tensors.size());
  std::ranges::transform(tensors, buffers.begin(), &Tensor::buffer);
  return buffers;
}

// Another library may use the tensors from lend to take_back. On a GPU that is on its stream, which
// may be the default one, and the host waits for neither call.
void lend(const std::vector<Tensor>& tensors, std::uintptr_t stream) {
  if (native_api().empty()) return wait_for_all_uses(buffers_of(tensors));
  detail::hand_to_stream(buffers_of(tensors), native_api(), stream_at(stream));
}

void take_back(const std::vector<Tensor>& tensors, std::uintptr_t stream) {
  if (!native_api().empty())
    detail::take_from_stream(buffers_of(tensors), native_api(), stream_at(stream));
}

// In DLPack, -1 asks for no ordering, and 0 to 2 are the default streams, for which the host waits.
void order_before(const Tensor& x, std::optional<std::intptr_t> stream) {
  constexpr std::intptr_t kLastDefaultStream = 2;
  if (stream == -1 && is_gpu()) return;
  if (stream.value_or(0) < -1 || (stream.value_or(-1) != -1 && !is_gpu()))
    throw nb::buffer_error(fmt::format("this device has no stream {}", stream.value_or(0)).c_str());
  const Unlocked guard;
  if (stream.value_or(0) <= kLastDefaultStream) return wait_for_all_uses({&x.buffer(), 1});
  detail::hand_to_stream({&x.buffer(), 1}, native_api(), stream_at(stream.value_or(0)));
}

nb::object to_numpy(const Tensor& given) {
  const Tensor x =
      given.type() == Type::bf16 ? unlocked([&] { return cast(given, Type::f32); }) : given;
  std::byte* bytes = nullptr;
  nb::object array = numpy_array(x.shape(), x.type(), bytes);
  unlocked([&] { x.runtime().read({bytes, x.buffer().size()}, x.buffer()); });
  return array;
}

nb::object to_dlpack(const Tensor& given, std::optional<std::intptr_t> stream,
                     std::optional<std::pair<int, int>> max_version, std::optional<DlDevice> device,
                     std::optional<bool> copies) {
  nb::object array;
  if (device == DlDevice{nb::device::cpu::value, 0} && copies != false &&
      detail::host_address(given.buffer()) == nullptr) {
    array = to_numpy(given);
  } else {
    if (device && device != dlpack_device())
      throw nb::buffer_error("the tensor is not on the device that is asked for");
    const Tensor x = copies == true ? unlocked([&] { return copy(given); }) : given;
    order_before(x, stream);
    void* address = is_gpu() ? detail::native_address(x.buffer(), native_api())
                             : detail::host_address(x.buffer());
    shared_buffers.add(address, x.buffer());
    array = array_of<nb::array_api>(address, x.shape(), x.type(), nb::cast(x), dlpack_device());
  }
  const nb::object method = array.attr("__dlpack__");
  return max_version ? method("max_version"_a = *max_version) : method();
}

// The native handle of the stream that computes, or nothing if this is no GPU.
std::optional<std::uintptr_t> compute_stream() {
  static std::atomic<void*> known{nullptr};
  if (!is_gpu()) return std::nullopt;
  if (known == nullptr) {
    const Unlocked guard;
    const Buffer outcome = runtime().allocate(0);
    const Use use{&outcome, Access::write};
    detail::submit_native(runtime(), native_api(), "find the stream", {&use, 1},
                          [](void* stream, auto /*memory*/) { known = stream; });
    runtime().wait(outcome);
  }
  return reinterpret_cast<std::uintptr_t>(known.load());
}

// The producer has made the compute stream wait for its own work.
Tensor from_capsule(nb::handle capsule) {
  using Array = nb::ndarray<nb::c_contig>;
  auto array = std::make_unique<Array>();
  if (!nb::try_cast(capsule, *array, false)) {
    throw nb::buffer_error(
        "only a writable array in C order can be shared. lockstep.tensor(array) makes a copy.");
  }
  const Shape shape = shape_in(*array);
  const Type type = type_in(*array);
  void* address = array->data();
  const std::size_t bytes = array->nbytes();
  if (reinterpret_cast<std::uintptr_t>(address) % size_of(type) != 0)
    throw nb::buffer_error("the array is not aligned. lockstep.tensor(array) makes a copy.");

  Buffer buffer = bytes > 0 ? shared_buffers.find(address, bytes) : Buffer();
  if (!buffer) {
    const Reference owner(nb::capsule(
        array.release(), [](void* kept) noexcept { delete static_cast<Array*>(kept); }));
    buffer = unlocked([&] { return runtime().wrap(address, bytes, [owner] {}); });
    shared_buffers.add(address, buffer);
  }
  if (const auto stream = compute_stream()) {
    unlocked([&] { detail::take_from_stream({&buffer, 1}, native_api(), stream_at(*stream)); });
  }
  return {buffer, shape, type};
}

Tensor upload(const nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>& array) {
  const std::span bytes(static_cast<const std::byte*>(array.data()), array.nbytes());
  return unlocked([shape = shape_in(array), type = type_in(array), bytes] {
    return detail::upload(runtime(), bytes, shape, type);
  });
}

}  // namespace

nb::object numpy_array(const Shape& shape, Type type, std::byte*& bytes, nb::object owner,
                       bool is_writable) {
  if (bytes == nullptr) {
    bytes = new std::byte[shape.elements() * size_of(type)];
    owner = nb::capsule(bytes, [](void* own) noexcept { delete[] static_cast<std::byte*>(own); });
  }
  return is_writable ? array_of<nb::numpy>(bytes, shape, type, owner)
                     : array_of<nb::numpy, nb::ro>(bytes, shape, type, owner);
}

void add_array_protocols(nb::class_<Tensor>& tensors) {
  tensors
      .def("numpy", to_numpy, nb::sig("def numpy(self) -> NDArray[Any]"),
           "A copy of the elements. bf16 becomes float32.")
      .def(
          "__array__",
          [](const Tensor& x, nb::handle dtype, std::optional<bool> copies) {
            if (copies == false) throw nb::value_error("this is a copy. Use numpy.from_dlpack.");
            return dtype.is_none() ? to_numpy(x) : to_numpy(x).attr("astype")(dtype);
          },
          "dtype"_a = nb::none(), "copy"_a = nb::none(),
          nb::sig("def __array__(self, dtype: Any = None, copy: bool | None = None) -> "
                  "NDArray[Any]"))
      .def("__reduce__",
           [](const Tensor& x) {
             return nb::make_tuple(nb::module_::import_("lockstep").attr("tensor"),
                                   nb::make_tuple(to_numpy(x), x.type()));
           })
      .def("__dlpack__", to_dlpack, nb::kw_only(), "stream"_a = nb::none(),
           "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none(),
           nb::sig(
               "def __dlpack__(self, *, stream: Any = None, max_version: tuple[int, int] | None = "
               "None, dl_device: tuple[int, int] | None = None, copy: bool | None = None) -> Any"))
      .def("__dlpack_device__", [](const Tensor&) { return dlpack_device(); });
  tensors.attr("__array_ufunc__") = nb::none();  // NumPy's operators then leave a tensor alone.
}

void bind_arrays(nb::module_& module) {
  module.def("upload", upload, nb::sig("def upload(array: object, /) -> Tensor"));
  module.def("from_capsule", from_capsule);
  module.def("dlpack_device", dlpack_device);
  module.def("compute_stream", compute_stream);
  module.def("retyped", [](const Tensor& bytes, const std::vector<std::int64_t>& sizes, Type type) {
    return Tensor(bytes.buffer(), Shape(sizes), type);
  });
  module.def("lend", lend, Unlock());
  module.def("take_back", take_back, Unlock());

  // nanobind imports NumPy for its first array, which it could not do in a finaliser.
  module.def("prepare_numpy", [] {
    std::byte* bytes = nullptr;
    static_cast<void>(numpy_array({}, Type::u8, bytes));
  });
}

}  // namespace lockstep::python
