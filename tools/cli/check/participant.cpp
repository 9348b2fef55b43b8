#include "check/participant.hpp"

#include <lockstep/plugin/host.hpp>
#include <lockstep/rendezvous/store_client.hpp>

namespace lockstep::check {
namespace {

std::shared_ptr<lks_store> open_store(const Settings& settings) {
  const auto client =
      std::make_shared<detail::StoreClient>(settings, detail::rendezvous_of_job(settings));
  return {new lks_store(client->table()), [client](const lks_store* table) { delete table; }};
}

}  // namespace

Participant::Participant(const BarePlugin& plugin, int kind, double timeout_seconds)
    : place(detail::read_placement()),
      fixture(plugin, (plugin.device + place.rank) % count_devices(plugin)) {
  table_ = plugin.tables.collectives.value_or(table_);
  if ((table_.kinds & LKS_BIT(kind)) == 0) conclude(kNotSupported, "");
  settings_.placement = place;
  settings_.timeout = std::chrono::hours(1);  // The check's own deadline comes first.
  store_ = open_store(settings_);
  stream_ = fixture.create_stream(LKS_STREAM_COMMUNICATION);
  barrier_at("opened");

  const std::vector<std::int32_t> hosts(place.world_size);
  const lks_group group{sizeof(lks_group), place.rank,   place.world_size, timeout_seconds,
                        store_.get(),      hosts.data(), "127.0.0.1"};
  lks_communicator* handle = nullptr;
  if (const Refusal refusal = check::attempt("communicator_create", table_.communicator_create,
                                             fixture.device(), &group, &handle)) {
    if (refusal->code == LKS_UNSUPPORTED) conclude(kNotSupported, refusal->text());
    fail("communicator_create failed: {}", refusal->text());
  }
  communicator_ = {handle, [destroy = table_.communicator_destroy](lks_communicator* used) {
                     entering("communicator_destroy");
                     destroy(used);
                   }};
}

Refusal Participant::attempt(lks_collective collective) const {
  collective.struct_size = sizeof(collective);
  lks_request* request = nullptr;
  Refusal refusal = check::attempt("request_start", table_.request_start, communicator_.get(),
                                   stream_.get(), &collective, &request);
  const bool has_started = !refusal;
  for (std::int32_t state = LKS_REQUEST_WAITING; !refusal && state != LKS_REQUEST_DONE;) {
    refusal = check::attempt("request_test", table_.request_test, request, &state);
    if (refusal || (state != LKS_REQUEST_WAITING && state != LKS_REQUEST_ENQUEUED)) continue;
    entering("request_wait");
    table_.request_wait(request, 200'000);
  }
  entering("request_destroy");
  if (has_started) table_.request_destroy(request);
  const Refusal late = fixture.outcome_of(stream_.get());
  return refusal ? refusal : late;
}

void Participant::run(const lks_collective& collective) const {
  if (const Refusal refusal = attempt(collective)) fail("rank {}: {}", place.rank, refusal->text());
}

void Participant::abort(const char* cause) const {
  entering("communicator_abort");
  table_.communicator_abort(communicator_.get(), cause);
}

Participant::Time Participant::agree_on(const std::string& name, Time own) const {
  const plugin::Store store(store_.get());
  const std::string key = "check/" + name;
  store.put(key.c_str(), std::to_string(own.time_since_epoch().count()));
  for (int rank = 0; rank < place.world_size; ++rank)
    own = std::max(own, Time(Time::duration(std::stoll(store.get(rank, key.c_str())))));
  return own;
}

}  // namespace lockstep::check
