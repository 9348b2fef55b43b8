#include <fmt/format.h>

#include <lockstep/creation.hpp>
#include <lockstep/detail/backend.hpp>
#include <lockstep/detail/sharing.hpp>
#include <lockstep/detail/transaction.hpp>

#include "states/state_codec.hpp"

namespace lockstep::detail {
namespace {

using Bytes = std::vector<std::uint8_t>;

// The state, and what its tensors look like.
Json outline_of(const State& state, NamedTensors& tensors) {
  Json outline{{"state", encode(state, tensors)}, {"tensors", Json::object()}};
  for (const auto& [name, tensor] : tensors) {
    const auto sizes = tensor.shape().sizes();
    outline["tensors"][name] = {{"type", tensor.type()},
                                {"shape", std::vector(sizes.begin(), sizes.end())}};
  }
  return outline;
}

NamedTensors empty_tensors(const Runtime& runtime, const Json& outline) {
  NamedTensors tensors;
  for (const auto& [name, look] : outline.at("tensors").items())
    tensors[name] = empty(runtime, Shape(look.at("shape").get<std::vector<std::int64_t>>()),
                          look.at("type").get<Type>());
  return tensors;
}

// The greatest of all ranks' sizes.
std::int64_t room_for(const Communicator& world, const Bytes& bytes) {
  const Tensor size = tensor(world.runtime(), std::array{std::ssize(bytes)});
  world.all_reduce(size, Reduction::max);
  constexpr std::int64_t kMostBytes = std::int64_t{1} << 36U;
  const auto room = size.item<std::int64_t>();
  if (room > kMostBytes)
    throw Error(ErrorCode::peer_failed, fmt::format("a rank has a state of {} bytes", room));
  return room;
}

Json unpack(std::span<const std::uint8_t> padded) {
  return Json::from_cbor(padded.begin(), padded.end(), false);
}

}  // namespace

State broadcast_state(const Communicator& world, const State& state) {
  if (is_alone(world)) return state;
  NamedTensors tensors;
  Bytes bytes = world.rank() == 0 ? Json::to_cbor(outline_of(state, tensors)) : Bytes();
  bytes.resize(room_for(world, bytes));
  const Tensor packed = tensor(world.runtime(), bytes);
  world.broadcast(packed);
  const Json outline = unpack(packed.to_vector<std::uint8_t>());
  if (world.rank() != 0) tensors = empty_tensors(world.runtime(), outline);
  for (const auto& [name, part] : tensors) world.broadcast(part);
  for (const auto& [name, part] : tensors) part.wait();
  return decode(outline.at("state"), tensors);
}

std::vector<State> gather_states(const Communicator& world, const State& own) {
  if (is_alone(world)) return {own};
  const Runtime& runtime = world.runtime();
  NamedTensors tensors;
  Json outline = outline_of(own, tensors);
  for (const auto& [name, part] : tensors) {
    Bytes bytes(part.buffer().size());
    part.runtime().read(std::as_writable_bytes(std::span(bytes)), part.buffer());
    outline["tensors"][name]["bytes"] = Json::binary(std::move(bytes));
  }
  Bytes bytes = Json::to_cbor(outline);
  bytes.resize(room_for(world, bytes));
  const Bytes all = world.all_gather(tensor(runtime, bytes)).to_vector<std::uint8_t>();

  std::vector<State> states;
  for (int rank = 0; rank < world.size(); ++rank) {
    outline = unpack(std::span(all).subspan(rank * bytes.size(), bytes.size()));
    tensors = empty_tensors(runtime, outline);
    for (const auto& [name, part] : tensors)
      runtime.write(part.buffer(),
                    std::as_bytes(std::span(outline["tensors"][name]["bytes"].get_binary())));
    states.push_back(decode(outline.at("state"), tensors));
  }
  return states;
}

State on_rank_zero(const Communicator& world, const std::function<State()>& function) {
  if (is_alone(world)) return world.rank() == 0 ? function() : State();
  State outcome;
  try {
    if (world.rank() == 0) outcome["result"] = function();
  } catch (...) {
    const Error error = as_error(std::current_exception());
    const std::string_view message = error.what();  // It may hold a path that is not UTF-8.
    outcome = {{"code", static_cast<int>(error.code())},
               {"message", tensor(world.runtime(), Bytes(message.begin(), message.end()))}};
  }
  outcome = broadcast_state(world, outcome);
  if (const State* result = outcome.find("result")) return *result;
  const Bytes message = outcome.at("message").as<Tensor>().to_vector<std::uint8_t>();
  throw Error(static_cast<ErrorCode>(outcome.at("code").as<int>()),
              {message.begin(), message.end()});
}

void check_agreement(const Communicator& world,
                     std::initializer_list<std::pair<std::string_view, std::uint64_t>> settings) {
  if (is_alone(world)) return;
  std::vector<std::int64_t> own;
  for (const auto& [name, value] : settings) own.push_back(static_cast<std::int64_t>(value));
  const auto all = world.all_gather(tensor(world.runtime(), own)).to_vector<std::int64_t>();
  for (std::size_t i = own.size(); i < all.size(); ++i) {
    const std::size_t place = i % own.size();
    if (all[i] == all[place]) continue;
    throw Error(
        ErrorCode::invalid_setting,
        fmt::format("ranks disagree on {}: rank 0 has {}, but rank {} has {}",
                    std::data(settings)[place].first, static_cast<std::uint64_t>(all[place]),
                    i / own.size(), static_cast<std::uint64_t>(all[i])));
  }
}

const Communicator& ControlChannel::carrier() {
  if (carrier_) return *carrier_;
  const Runtime& runtime = world_.runtime();
  if (is_asynchronous(runtime))
    host_.emplace(Options{.backend = "cpu",
                          .device = 0,
                          .threads = 1,
                          .timeout = runtime.settings().timeout.count(),
                          .log_level = LogLevel::error,
                          .trace = ""});
  if (host_) return carrier_.emplace(join(*host_));
  return carrier_.emplace(order_ == Order::apart ? join(runtime) : world_);
}

void ControlChannel::abort(const std::string& cause) const noexcept {
  world_.abort(cause);
  if (carrier_) carrier_->abort(cause);
}

Bytes ControlChannel::poll(const Bytes& own) {
  if (is_alone(world_)) return own;
  const Tensor votes = tensor(carrier().runtime(), own);
  carrier().all_reduce(votes, Reduction::max);
  keep_pace(votes.runtime(), votes.buffer());
  return votes.to_vector<std::uint8_t>();
}

// Ranks notice a collective that differs from theirs, and this one is like none of another call.
void ControlChannel::enter_collective(std::string_view call) {
  if (is_alone(world_)) return;
  try {
    const Tensor name = tensor(carrier().runtime(), Bytes(call.begin(), call.end()));
    carrier().all_reduce(name, Reduction::min);
    if (!std::ranges::equal(name.to_vector<std::uint8_t>(), Bytes(call.begin(), call.end())))
      throw Error(ErrorCode::invalid_argument, "another rank is in another call");
  } catch (const Error& error) {
    std::throw_with_nested(
        Error(error.code(),
              fmt::format("{} must be called by all ranks together, and not by rank {} alone: {}",
                          call, world_.rank(), error.what()),
              error.rank()));
  }
}

}  // namespace lockstep::detail
