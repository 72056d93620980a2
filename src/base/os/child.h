#pragma once

// Further processes of this program, and the channels to them.

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/os/descriptor.h"
#include "base/os/socket.h"

namespace sluice::os {

// Carries whole messages, or connections, between two processes. It has no address, so no third can reach it.
class ProcessChannel {
 public:
  static std::pair<ProcessChannel, ProcessChannel> make_pair();
  // The one that the parent gave to Child at this index. Fails if there is none.
  static ProcessChannel inherited(int index);

  // False if the other process has gone.
  bool send(std::string_view message) const;
  // Nothing once the other process has gone, or `closing` is raised.
  std::optional<std::string> receive(const Flag& closing) const;

  // The same for connections.
  std::optional<Socket> connect(const Flag& closing) const;
  std::optional<Socket> accept(const Flag& closing) const;

 private:
  friend class Child;
  explicit ProcessChannel(Descriptor descriptor) : descriptor_(std::move(descriptor)) {}
  bool wait(const Flag& closing) const;

  Descriptor descriptor_;
};

// This same program with other arguments. It shares standard error, but not the terminal's Ctrl-C.
class Child {
 public:
  Child(const std::vector<std::string>& words, std::span<const ProcessChannel* const> channels);
  Child(const Child&) = delete;
  // Kills it, if it still runs.
  ~Child();

  // Any thread may call these, even after the child has ended.
  void terminate() const;
  void kill() const;
  // Waits for its end, and returns its exit status, or 128 plus the signal that ended it.
  int wait() const;

 private:
  int id_ = 0;
};

// For a Child: it is killed when the thread that started it ends, even by a kill.
void end_with_parent();

}  // namespace sluice::os
