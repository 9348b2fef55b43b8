#include "standard.hpp"

#include <fmt/format.h>

namespace lockstep::detail {

Operation resolve(const Runtime& runtime, const Definition& definition) {
  Operation operation(runtime, definition.name);
  if (operation.signature().empty() || plugin::detail::parse_signature(operation.signature()) ==
                                           plugin::detail::parse_signature(definition.signature))
    return operation;
  throw Error(ErrorCode::unsupported,
              fmt::format(R"(the {} backend gives "{}" the signature "{}", where it must be "{}")",
                          runtime.settings().backend, definition.name, operation.signature(),
                          definition.signature));
}

}  // namespace lockstep::detail
