#include <fmt/format.h>
#include <fmt/ranges.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <memory>
#include <set>

#include <lockstep/error.hpp>
#include <lockstep/os/text.hpp>
#include <lockstep/rendezvous/network.hpp>

namespace lockstep::detail {
namespace {

// Empty unless it is an Internet address that needs no interface named with it.
std::string in_numbers(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6) ||
      getnameinfo(address, sizeof(sockaddr_in6), text.data(), text.size(), nullptr, 0,
                  NI_NUMERICHOST) != 0)
    return "";
  return std::ranges::count(text, '%') == 0 ? text.data() : "";
}

std::string namespace_of(const char* kind) {
  std::error_code ignored;
  return std::filesystem::read_symlink(fmt::format("/proc/self/ns/{}", kind), ignored);
}

}  // namespace

std::string machine_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::array<char, 256> name{};
  if (boot.empty()) gethostname(name.data(), name.size() - 1);
  return boot + name.data();
}

std::string host_identity() {
  return fmt::format("{} {} {} {} {}", machine_identity(), namespace_of("net"), namespace_of("pid"),
                     geteuid(), os::variable("LOCKSTEP_HOST_RANK"));
}

std::vector<std::string> addresses_of(const std::string& interface) {
  ifaddrs* first = nullptr;
  getifaddrs(&first);
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<std::string> addresses;
  std::set<std::string> names;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    const std::string address = in_numbers(each->ifa_addr);
    if (address.empty() || (each->ifa_flags & IFF_UP) == 0) continue;
    names.insert(each->ifa_name);
    if (interface.empty() ? (each->ifa_flags & IFF_LOOPBACK) == 0 : interface == each->ifa_name)
      addresses.push_back(address);
  }
  if (addresses.empty() && !interface.empty()) {
    throw Error(ErrorCode::invalid_setting,
                fmt::format("interface is \"{}\", but must be one that has an address: {}",
                            interface, fmt::join(names, ", ")));
  }
  std::ranges::stable_partition(
      addresses, [](const std::string& each) { return each.find(':') == std::string::npos; });
  return addresses;
}

Ends ends_of(int socket) {
  const auto end = [socket](auto read_end) {
    sockaddr_storage address{};
    socklen_t size = sizeof(address);
    read_end(socket, reinterpret_cast<sockaddr*>(&address), &size);
    return in_numbers(reinterpret_cast<sockaddr*>(&address));
  };
  const Ends ends{end(getsockname), end(getpeername)};
  return ends.own.starts_with("127.") || ends.own == "::1" ? Ends{} : ends;
}

}  // namespace lockstep::detail
