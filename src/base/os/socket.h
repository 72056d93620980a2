#pragma once

// TCP with deadlines, for threads that each serve one connection.

#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include "base/os/descriptor.h"

namespace sluice::os {

using Deadline = std::chrono::steady_clock::time_point;
using Duration = std::chrono::steady_clock::duration;

inline Deadline after(Duration duration) { return std::chrono::steady_clock::now() + duration; }

// A flag that one thread raises and another waits for, together with a socket. Raising it is safe in a signal handler.
class Flag {
 public:
  Flag();

  void raise() const;
  void lower() const;
  void wait() const;
  int number() const { return descriptor_.number(); }

 private:
  Descriptor descriptor_;
};

// The client has left or has stopped reading, or the server is closing. Nothing more can be said to it.
struct Disconnected {};

// Every wait throws Disconnected once `closing` is raised.
class Socket {
 public:
  Socket(Descriptor descriptor, const Flag& closing) : descriptor_(std::move(descriptor)), closing_(closing) {}

  // Appends what has arrived. Returns false if nothing has by the deadline.
  bool receive(std::string& buffer, Deadline deadline);
  // Gives up when the client takes no byte for as long as `patience`.
  void send(std::string_view bytes, Duration patience);
  // Until `flag` is raised, which it then lowers, or the deadline. Throws as soon as the client leaves.
  void await(const Flag& flag, Deadline deadline);

  // Until `other` has something to receive, or has ended. Throws as soon as this one's client leaves.
  void await(const Socket& other);

  // Sends what fits at once, and then the end of the stream.
  void end_with(std::string_view bytes) noexcept;
  // Discards what the client still sends. Closing with that unread would reset the connection, and lose the answer.
  void linger(Deadline deadline);

 private:
  bool wait(short events, Deadline deadline, int other = -1);

  Descriptor descriptor_;
  const Flag& closing_;
};

class Listener {
 public:
  // Port 0 takes any free one.
  Listener(const std::string& host, int port);

  // Waits for a client. Nothing once `closing` is raised.
  std::optional<Socket> accept(const Flag& closing);

  const std::string& url() const { return url_; }
  bool on_loopback() const { return on_loopback_; }

 private:
  Descriptor descriptor_;
  std::string url_;
  bool on_loopback_ = false;
};

// Whether `text` spells an address in 127.0.0.0/8, or ::1.
bool is_loopback_address(const std::string& text);

// Raises this process's limit on descriptors towards `wanted`, and returns how many of those it may have.
int reserve_descriptors(int wanted);

}  // namespace sluice::os
