#include "base/os/socket.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstring>
#include <memory>

#include "base/error.h"

namespace sluice::os {
namespace {

constexpr size_t kReceiveBytes = 1 << 16;

void enable(int socket, int level, int option) {
  const int on = 1;
  setsockopt(socket, level, option, &on, sizeof on);
}

Descriptor listen_on(const std::string& host, int port) {
  require(port >= 0 && port <= 65535, "--port must be from 0 to 65535, not {}", port);
  const addrinfo hints{.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  require(error == 0, "cannot listen on '{}': {}; --host takes an address of this machine", host, gai_strerror(error));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);

  // Clients that are given a name with both kinds of address all try IPv4, and only some IPv6.
  const addrinfo* address = found;
  while (address->ai_family != AF_INET && address->ai_next != nullptr) address = address->ai_next;
  Descriptor descriptor(socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  enable(descriptor.number(), SOL_SOCKET, SO_REUSEADDR);
  if (bind(descriptor.number(), address->ai_addr, address->ai_addrlen) != 0 ||
      listen(descriptor.number(), SOMAXCONN) != 0) {
    fail("cannot listen on {} port {}: {}; choose another --host or --port", host, port, std::strerror(errno));
  }
  return descriptor;
}

bool should_retry() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

Flag::Flag() : descriptor_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
  if (number() < 0) throw std::runtime_error("the server is out of file descriptors");
}

void Flag::raise() const { eventfd_write(number(), 1); }

void Flag::lower() const {
  eventfd_t count = 0;
  eventfd_read(number(), &count);
}

void Flag::wait() const {
  pollfd watched{number(), POLLIN};
  while (poll(&watched, 1, -1) != 1) continue;
}

// Returns whether the socket has one of the events, or an error. Input on the `other` descriptor also ends the wait.
bool Socket::wait(short events, Deadline deadline, int other) {
  std::array<pollfd, 3> watched{{{descriptor_.number(), events}, {closing_.number(), POLLIN}, {other, POLLIN}}};
  for (int ready = -1; ready < 0;) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - after({}));
    ready = poll(watched.data(), watched.size(), static_cast<int>(std::clamp<int64_t>(left.count(), 0, INT_MAX)));
  }
  if (watched[1].revents != 0) throw Disconnected{};
  return watched[0].revents != 0;
}

bool Socket::receive(std::string& buffer, Deadline deadline) {
  std::array<char, kReceiveBytes> bytes;
  while (after({}) < deadline && wait(POLLIN, deadline)) {
    const ssize_t size = recv(descriptor_.number(), bytes.data(), bytes.size(), 0);
    if (size > 0) {
      buffer.append(bytes.data(), size);
      return true;
    }
    if (size == 0 || !should_retry()) throw Disconnected{};
  }
  return false;
}

void Socket::send(std::string_view bytes, Duration patience) {
  while (!bytes.empty()) {
    const ssize_t size = ::send(descriptor_.number(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (size >= 0) {
      bytes.remove_prefix(size);
    } else if (!should_retry() || !wait(POLLOUT, after(patience))) {
      throw Disconnected{};
    }
  }
}

void Socket::await(const Flag& flag, Deadline deadline) {
  if (wait(POLLRDHUP, deadline, flag.number())) throw Disconnected{};
  flag.lower();
}

void Socket::await(const Socket& other) {
  if (wait(POLLRDHUP, Deadline::max(), other.descriptor_.number())) throw Disconnected{};
}

void Socket::end_with(std::string_view bytes) noexcept {
  ::send(descriptor_.number(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  shutdown(descriptor_.number(), SHUT_WR);
}

void Socket::linger(Deadline deadline) {
  end_with("");
  for (std::string discarded; receive(discarded, deadline);) discarded.clear();
}

Listener::Listener(const std::string& host, int port) : descriptor_(listen_on(host, port)) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  std::array<char, NI_MAXHOST> name{};
  std::array<char, NI_MAXSERV> service{};
  getsockname(descriptor_.number(), reinterpret_cast<sockaddr*>(&address), &size);
  getnameinfo(reinterpret_cast<sockaddr*>(&address), size, name.data(), name.size(), service.data(), service.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  url_ = address.ss_family == AF_INET6 ? fmt::format("http://[{}]:{}", name.data(), service.data())
                                       : fmt::format("http://{}:{}", name.data(), service.data());
  on_loopback_ = is_loopback_address(name.data());
}

std::optional<Socket> Listener::accept(const Flag& closing) {
  while (true) {
    std::array<pollfd, 2> watched{{{closing.number(), POLLIN}, {descriptor_.number(), POLLIN}}};
    poll(watched.data(), watched.size(), -1);
    if (watched[0].revents != 0) return std::nullopt;
    Descriptor client(accept4(descriptor_.number(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (client.number() >= 0) {
      enable(client.number(), IPPROTO_TCP, TCP_NODELAY);
      enable(client.number(), SOL_SOCKET, SO_KEEPALIVE);
      return Socket(std::move(client), closing);
    }
    if (!should_retry()) poll(watched.data(), 1, 10);  // out of descriptors, for now
  }
}

bool is_loopback_address(const std::string& text) {
  in_addr four{};
  in6_addr six{};
  if (inet_pton(AF_INET, text.c_str(), &four) == 1) return ntohl(four.s_addr) >> 24 == IN_LOOPBACKNET;
  return inet_pton(AF_INET6, text.c_str(), &six) == 1 && IN6_IS_ADDR_LOOPBACK(&six);
}

int reserve_descriptors(int wanted) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::clamp<rlim_t>(wanted, limit.rlim_cur, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int>(std::min<rlim_t>(wanted, limit.rlim_cur));
}

}  // namespace sluice::os
