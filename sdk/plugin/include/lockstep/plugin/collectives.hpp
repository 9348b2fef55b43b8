// Builds the collectives table from C++ classes. abi.h has each method's contract.
//
// Derive from Communicator and Request. The communicator class also has the constructor
//
//   MyCommunicator(MyDevice&, const lks_group&);
//
// and its destructor leaves the group. The table is collectives<MyDevice, MyCommunicator>(kinds).
//
// Thread safety: any thread may call a method, beside the calls that its entry in abi.h allows.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>

#include <lockstep/plugin/abi.h>
#include <lockstep/plugin/backend.hpp>

namespace lockstep::plugin {

class Request : public Handle {
 public:
  // Returns one of the LKS_REQUEST_ states.
  [[nodiscard]] virtual int test() = 0;
  virtual void wait(std::chrono::nanoseconds limit) noexcept = 0;
};

class Communicator : public Handle {
 public:
  [[nodiscard]] virtual std::unique_ptr<Request> start(Stream& stream,
                                                       const lks_collective& collective) = 0;
  virtual void abort(const char* cause) noexcept = 0;
  virtual void check() {}
};

template <class MyDevice, class MyCommunicator>
constexpr lks_collectives collectives(std::uint64_t kinds) {
  return {
      .struct_size = sizeof(lks_collectives),
      .kinds = kinds,
      .communicator_create =
          [](lks_device* device, const lks_group* group, lks_communicator** communicator,
             lks_error* error) {
            return guard(error, [&] {
              *communicator = release<lks_communicator>(
                  std::make_unique<MyCommunicator>(object<MyDevice>(device), *group));
            });
          },
      .communicator_destroy = destroy<lks_communicator>,
      .communicator_abort =
          [](lks_communicator* communicator, const char* cause) {
            object<Communicator>(communicator).abort(cause);
          },
      .request_start =
          [](lks_communicator* communicator, lks_stream* stream, const lks_collective* collective,
             lks_request** request, lks_error* error) {
            return guard(error, [&] {
              *request = release<lks_request>(
                  object<Communicator>(communicator).start(object<Stream>(stream), *collective));
            });
          },
      .request_test =
          [](lks_request* request, int32_t* state, lks_error* error) {
            return guard(error, [&] { *state = object<Request>(request).test(); });
          },
      .request_wait =
          [](lks_request* request, uint64_t nanoseconds) {
            object<Request>(request).wait(std::chrono::nanoseconds(nanoseconds));
          },
      .request_destroy = destroy<lks_request>,
      .communicator_check =
          [](lks_communicator* communicator, lks_error* error) {
            return guard(error, [&] { object<Communicator>(communicator).check(); });
          },
  };
}

}  // namespace lockstep::plugin
