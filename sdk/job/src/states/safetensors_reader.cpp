#include <algorithm>
#include <cmath>
#include <cstring>

#include <lockstep/creation.hpp>
#include <lockstep/safetensors.hpp>

#include "files/input_file.hpp"
#include "states/safetensors_header.hpp"
#include "states/tensor_file.hpp"

namespace lockstep {
namespace detail {
namespace {

// A type of the format. One that no tensor has is widened to one that holds each of its values.
struct Stored {
  std::string_view name;
  std::size_t size;
  Type type;
  bool (*widen)(const std::byte* from, std::byte* to) = nullptr;  // False if it does not fit.
};

template <class From, class To>
bool widen_integer(const std::byte* from, std::byte* to) {
  From value;
  std::memcpy(&value, from, sizeof(value));
  const To wide = static_cast<To>(value);  // NOLINT(bugprone-signed-char-misuse)
  std::memcpy(to, &wide, sizeof(wide));
  return std::in_range<To>(value);
}

// It is the upper byte of an f16.
bool widen_e5m2(const std::byte* from, std::byte* to) {
  to[0] = std::byte{0};
  to[1] = *from;
  return true;
}

// It has no infinity, and is a NaN only with all bits set.
bool widen_e4m3(const std::byte* from, std::byte* to) {
  const int bits = std::to_integer<int>(*from);
  const int exponent = bits >> 3 & 15;
  const double size = (bits & 127) == 127 ? NAN
                                          : std::ldexp((bits & 7) + (exponent > 0 ? 8 : 0),
                                                       std::max(exponent, 1) - 10);
  const Half value = convert<Half>(bits < 128 ? size : -size);
  std::memcpy(to, &value, sizeof(value));
  return true;
}

constexpr std::array<Stored, 15> kStored{{
    {"F32", 4, Type::f32},
    {"F64", 8, Type::f64},
    {"F16", 2, Type::f16},
    {"BF16", 2, Type::bf16},
    {"I32", 4, Type::i32},
    {"I64", 8, Type::i64},
    {"U8", 1, Type::u8},
    {"BOOL", 1, Type::u8},
    {"I8", 1, Type::i32, widen_integer<std::int8_t, std::int32_t>},
    {"I16", 2, Type::i32, widen_integer<std::int16_t, std::int32_t>},
    {"U16", 2, Type::i32, widen_integer<std::uint16_t, std::int32_t>},
    {"U32", 4, Type::i64, widen_integer<std::uint32_t, std::int64_t>},
    {"U64", 8, Type::i64, widen_integer<std::uint64_t, std::int64_t>},
    {"F8_E5M2", 1, Type::f16, widen_e5m2},
    {"F8_E4M3", 1, Type::f16, widen_e4m3},
}};

std::string in_quotes(const std::string& text) {
  return Json(text.substr(0, 200)).dump(-1, ' ', false, Json::error_handler_t::replace);
}

struct Entry {
  std::string name;
  const Stored* stored;
  Shape shape;
  std::uint64_t begin;
  std::uint64_t end;
};

class Reader {
 public:
  Reader(const std::filesystem::path& path, const ByteSink& witness)
      : file_(path), witness_(witness) {}

  // Nothing is allocated for a tensor until the whole header has been checked against the file.
  std::vector<Entry> read_header() {
    std::uint64_t size = 0;
    read(std::as_writable_bytes(std::span(&size, 1)));
    if (size > kMostHeaderBytes)
      file_.fail(fmt::format(
          "its header claims {} bytes, and the limit is 100 MB. Is it a safetensors file?", size));
    if (size > file_.size() - sizeof(size)) file_.fail("it is truncated within its header");
    std::string text;
    text.reserve(size + 4);  // For parse_header.
    text.resize(size);
    read(std::as_writable_bytes(std::span(text)));
    const std::uint64_t data_size = file_.size() - sizeof(size) - size;
    std::vector<Entry> entries;
    try {
      parse_header(text, [&](const HeaderFields& fields) {
        entries.push_back(entry_of(fields, data_size));
      });
    } catch (const std::invalid_argument& error) {
      file_.fail(fmt::format("its header is broken: {}", error.what()));
    }
    std::ranges::sort(entries, {}, &Entry::name);
    if (const auto twice = std::ranges::adjacent_find(entries, {}, &Entry::name);
        twice != entries.end())
      fail(twice->name, "is there twice");
    std::ranges::sort(entries, {},
                      [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
    std::uint64_t covered = 0;
    for (const Entry& entry : entries) {
      if (std::exchange(covered, entry.end) != entry.begin)
        fail(entry.name, "overlaps another, or leaves a gap");
    }
    if (covered != data_size)
      file_.fail(fmt::format("its last {} bytes belong to no tensor", data_size - covered));
    return entries;
  }

  Tensor read_tensor(const Runtime& runtime, const Entry& entry) {
    const Stored& stored = *entry.stored;
    const std::size_t wide = size_of(stored.type);
    Tensor result = empty(runtime, entry.shape, stored.type);
    for (std::uint64_t done = 0; done < entry.end - entry.begin; done += piece_.size()) {
      piece_.resize(std::min(kPieceBytes, entry.end - entry.begin - done));
      read(piece_);
      std::vector<std::byte> widened(stored.widen != nullptr ? piece_.size() / stored.size * wide
                                                             : 0);
      for (std::size_t i = 0; i < widened.size() / wide; ++i) {
        if (!stored.widen(&piece_[i * stored.size], &widened[i * wide]))
          fail(entry.name, "has a value beyond i64");
      }
      const auto& bytes = widened.empty() ? piece_ : widened;
      runtime.write(result.buffer().slice(done / stored.size * wide, bytes.size()), bytes);
    }
    return result;
  }

 private:
  [[noreturn]] void fail(const std::string& name, std::string_view cause) const {
    file_.fail(fmt::format("the tensor {} {}", in_quotes(name), cause));
  }

  void read(std::span<std::byte> into) {
    file_.read(into);
    witness_(into);
  }

  Entry entry_of(const HeaderFields& fields, std::uint64_t data_size) const {
    const std::string& name = fields.name;
    if (!fields.dtype) fail(name, "has no valid dtype");
    const auto* stored = std::ranges::find(kStored, *fields.dtype, &Stored::name);
    if (stored == kStored.end())
      fail(name,
           fmt::format("has the dtype {}, which no tensor can hold", in_quotes(*fields.dtype)));
    const auto offsets = fields.data_offsets.value_or(std::vector<std::int64_t>());
    if (offsets.size() != 2 || offsets[0] > offsets[1]) fail(name, "has no valid data_offsets");
    if (std::cmp_greater(offsets[1], data_size))
      fail(name, fmt::format("lies outside the file: it ends at {}, and the data at {}", offsets[1],
                             data_size));
    if (!fields.shape) fail(name, "has no valid shape");
    Entry entry{name,
                stored,
                {},
                static_cast<std::uint64_t>(offsets[0]),
                static_cast<std::uint64_t>(offsets[1])};
    try {
      entry.shape = Shape(*fields.shape);
    } catch (const Error& error) {
      fail(name, fmt::format("is unusable: {:.200}", error.what()));
    }
    const std::uint64_t bytes = entry.end - entry.begin;
    if (bytes % stored->size != 0 ||
        std::cmp_not_equal(bytes / stored->size, entry.shape.elements()))
      fail(name,
           fmt::format("is {}{}, but has {} bytes", stored->name, to_string(entry.shape), bytes));
    return entry;
  }

  const InputFile file_;
  const ByteSink& witness_;
  std::vector<std::byte> piece_;
};

}  // namespace

NamedTensors read_tensors(const Runtime& runtime, const std::filesystem::path& path,
                          const ByteSink& witness) {
  Reader reader(path, witness);
  NamedTensors tensors;
  for (const Entry& entry : reader.read_header())
    tensors.emplace(entry.name, reader.read_tensor(runtime, entry));
  return tensors;
}

}  // namespace detail

std::map<std::string, Tensor> load_safetensors(const Runtime& runtime,
                                               const std::filesystem::path& path) {
  return detail::read_tensors(runtime, path, [](auto) {});
}

}  // namespace lockstep
