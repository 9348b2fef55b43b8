// Builds an entry of the operations table from a C++ function.
//
//   void scale(MyStream&, lks_type, lks_buffer y, lks_buffer x, std::int64_t count, double factor);
//   constexpr lks_operation kScale = operation<scale>(LKS_OP_SCALE, LKS_BIT(LKS_F32));
//
// After the stream and the type, the function takes the signature's arguments in order. If they do
// not match the signature, the entry does not compile.
//
// Thread safety: on a synchronous device, several threads may be in one operation at once.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <list>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include <lockstep/plugin/abi.h>
#include <lockstep/plugin/backend.hpp>
#include <lockstep/plugin/detail/signature.hpp>
#include <lockstep/plugin/operations.h>

namespace lockstep::plugin {
namespace detail {

template <class Parameter>
Parameter unpack(const lks_argument& argument) {
  if constexpr (std::is_same_v<Parameter, std::int64_t>) {
    return argument.integer;
  } else if constexpr (std::is_same_v<Parameter, double>) {
    return argument.real;
  } else {
    return Parameter{argument.buffer};
  }
}

template <class Parameter>
constexpr bool takes(ArgumentKind kind) {
  return std::is_same_v<Parameter, std::int64_t> == (kind == ArgumentKind::integer) &&
         std::is_same_v<Parameter, double> == (kind == ArgumentKind::real);
}

template <auto Function>
struct Adapter;

template <class MyStream, class... Parameters, void (*Function)(MyStream&, lks_type, Parameters...)>
struct Adapter<Function> {
  static constexpr bool matches(const Signature& signature) {
    [[maybe_unused]] std::size_t next = 0;
    return signature.size == sizeof...(Parameters) &&
           (takes<Parameters>(signature.kinds.at(next++)) && ...);
  }

  static lks_status run(lks_stream* stream, const lks_call* call, lks_error* error) noexcept {
    return guard(error, [&] {
      invoke(object<MyStream>(stream), *call, std::index_sequence_for<Parameters...>{});
    });
  }

  template <std::size_t... Index>
  static void invoke(MyStream& stream, const lks_call& call,
                     std::index_sequence<Index...> /*all*/) {
    Function(stream, call.type, unpack<Parameters>(call.arguments[Index])...);
  }
};

}  // namespace detail

// A buffer parameter is an lks_buffer, or any type that can be made from one.
template <auto Function>
consteval lks_operation operation(const char* name, const char* signature, std::uint64_t types) {
  const auto parsed = detail::parse_signature(signature);
  if (!parsed || !detail::Adapter<Function>::matches(*parsed)) {
    throw Error(LKS_FAILED, "the function's parameters do not match the signature");
  }
  return {sizeof(lks_operation), name, signature, types, detail::Adapter<Function>::run, nullptr};
}

using OperationList = std::span<const lks_operation>;

// The table of some static arrays of operations. Make it once: its list is never freed, because an
// exit handler may still compute.
inline lks_operations table_of(std::initializer_list<OperationList> parts) {
  static auto* const kLists = new std::list<std::vector<const lks_operation*>>;
  auto* const list = &kLists->emplace_back();
  for (const OperationList part : parts) {
    for (const lks_operation& entry : part) list->push_back(&entry);
  }
  list->push_back(nullptr);
  return {sizeof(lks_operations), list->data()};
}

}  // namespace lockstep::plugin
