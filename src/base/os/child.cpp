#include "base/os/child.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>

#include "base/error.h"

namespace sluice::os {
namespace {

constexpr int kFirstChannel = 100;  // clear of the descriptors that a shell passes on, as for <(...)

std::pair<Descriptor, Descriptor> socket_pair(int type) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::runtime_error("the server is out of file descriptors");
  }
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

// One byte, with a descriptor attached.
struct Parcel {
  char byte = 0;
  iovec bytes{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &bytes, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
};

ssize_t uninterrupted(const auto& call) {
  ssize_t result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

}  // namespace

std::pair<ProcessChannel, ProcessChannel> ProcessChannel::make_pair() {
  auto [one, other] = socket_pair(SOCK_SEQPACKET);
  return {ProcessChannel(std::move(one)), ProcessChannel(std::move(other))};
}

ProcessChannel ProcessChannel::inherited(int index) {
  require(fcntl(kFirstChannel + index, F_SETFD, FD_CLOEXEC) == 0, "only the server itself can start this process");
  return ProcessChannel(Descriptor(kFirstChannel + index));
}

bool ProcessChannel::wait(const Flag& closing) const {
  std::array<pollfd, 2> watched{{{closing.number(), POLLIN}, {descriptor_.number(), POLLIN}}};
  uninterrupted([&] { return poll(watched.data(), watched.size(), -1); });
  return watched[0].revents == 0;
}

bool ProcessChannel::send(std::string_view message) const {
  return uninterrupted([&] { return ::send(descriptor_.number(), message.data(), message.size(), MSG_NOSIGNAL); }) >= 0;
}

std::optional<std::string> ProcessChannel::receive(const Flag& closing) const {
  if (!wait(closing)) return std::nullopt;
  const ssize_t size = recv(descriptor_.number(), nullptr, 0, MSG_PEEK | MSG_TRUNC);
  if (size <= 0) return std::nullopt;
  std::string message(size, '\0');
  if (recv(descriptor_.number(), message.data(), message.size(), 0) != size) return std::nullopt;
  return message;
}

std::optional<Socket> ProcessChannel::connect(const Flag& closing) const {
  auto [own, theirs] = socket_pair(SOCK_STREAM | SOCK_NONBLOCK);
  Parcel parcel;
  cmsghdr* attached = CMSG_FIRSTHDR(&parcel.header);
  attached->cmsg_len = CMSG_LEN(sizeof(int));
  attached->cmsg_level = SOL_SOCKET;
  attached->cmsg_type = SCM_RIGHTS;
  const int number = theirs.number();
  std::memcpy(CMSG_DATA(attached), &number, sizeof number);
  if (uninterrupted([&] { return sendmsg(descriptor_.number(), &parcel.header, MSG_NOSIGNAL); }) < 0)
    return std::nullopt;
  return Socket(std::move(own), closing);
}

std::optional<Socket> ProcessChannel::accept(const Flag& closing) const {
  while (wait(closing)) {
    Parcel parcel;
    if (recvmsg(descriptor_.number(), &parcel.header, MSG_CMSG_CLOEXEC) <= 0) break;
    const cmsghdr* attached = CMSG_FIRSTHDR(&parcel.header);
    if (attached == nullptr) continue;  // out of descriptors, for now
    int number = 0;
    std::memcpy(&number, CMSG_DATA(attached), sizeof number);
    return Socket(Descriptor(number), closing);
  }
  return std::nullopt;
}

Child::Child(const std::vector<std::string>& words, std::span<const ProcessChannel* const> channels) {
  std::vector<std::string> arguments{program_invocation_name};
  arguments.insert(arguments.end(), words.begin(), words.end());
  std::vector<char*> pointers;
  for (std::string& argument : arguments) pointers.push_back(argument.data());
  pointers.push_back(nullptr);

  // By way of higher numbers, so that placing one channel cannot close another.
  std::vector<Descriptor> copies;
  const int past_last = kFirstChannel + static_cast<int>(channels.size());
  for (const ProcessChannel* channel : channels) {
    copies.emplace_back(fcntl(channel->descriptor_.number(), F_DUPFD_CLOEXEC, past_last));
    require(copies.back().number() >= 0, "cannot start a process for want of file descriptors; raise ulimit -n");
  }
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int place = kFirstChannel; const Descriptor& copy : copies) {
    posix_spawn_file_actions_adddup2(&actions, copy.number(), place++);
  }
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);  // so that the terminal's signals are for the parent alone
  std::signal(SIGCHLD, SIG_DFL);  // if a parent had it ignored, there would be no exit status to wait for
  // The link leads to this very program, even once an upgrade has replaced its file.
  const int error = posix_spawn(&id_, "/proc/self/exe", &actions, &attributes, pointers.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  require(error == 0, "cannot start a process: {}", std::strerror(error));
}

Child::~Child() {
  kill();
  uninterrupted([&] { return waitpid(id_, nullptr, 0); });
}

void Child::terminate() const { ::kill(id_, SIGTERM); }
void Child::kill() const { ::kill(id_, SIGKILL); }

// It is left unreaped until the destructor, so that its id cannot pass to another process.
int Child::wait() const {
  siginfo_t ending{};
  uninterrupted([&] { return waitid(P_PID, id_, &ending, WEXITED | WNOWAIT); });
  return ending.si_code == CLD_EXITED ? ending.si_status : 128 + ending.si_status;
}

void end_with_parent() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_NAME, program_invocation_short_name);  // or `top` would show "exe"
}

}  // namespace sluice::os
