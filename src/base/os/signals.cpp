#include "base/os/signals.h"

#include <termios.h>
#include <unistd.h>

#include <csignal>
#include <tuple>

namespace sluice::os {
namespace {

std::atomic<bool> second_signal_ends = true;

// The system spares a container's first process the signals that it does not handle, even its own.
bool is_first_process() { return getpid() == 1; }

void end_by(int signal) {
  if (is_first_process()) _exit(128 + signal);
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

// A signal to stop then calls the lambda, which captures nothing, and ends the process as it would have.
template <class Tidy>
void tidy_if_stopped(Tidy /*tidy*/) {
  const auto stop = [](int signal) {
    Tidy{}();
    end_by(signal);
  };
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    if (std::signal(signal, stop) == SIG_IGN) std::signal(signal, SIG_IGN);  // as under nohup
  }
}

}  // namespace

void end_if_stopped() {
  if (is_first_process()) tidy_if_stopped([] {});
}

const Flag& stop_signal() {
  static const Flag flag;
  static std::atomic<bool> raised = false;
  struct sigaction action {};
  action.sa_flags = SA_RESTART;
  action.sa_handler = [](int signal) {
    if (raised.exchange(true) && second_signal_ends) _exit(128 + signal);
    flag.raise();
  };
  for (const int signal : {SIGTERM, SIGINT}) sigaction(signal, &action, nullptr);
  return flag;
}

void ignore_second_signal() { second_signal_ends = false; }

std::atomic<bool>& catch_interrupts() {
  static std::atomic<bool> interrupted = false;
  struct sigaction action {};
  action.sa_handler = [](int /*signal*/) { interrupted = true; };
  sigaction(SIGINT, &action, nullptr);
  return interrupted;
}

void exit_interrupted() { end_by(SIGINT); }

void delete_if_stopped(const std::string& path) {
  static const std::string doomed = path;
  tidy_if_stopped([] { unlink(doomed.c_str()); });
}

void restore_terminal_if_stopped(std::FILE* screen, const std::string& reset) {
  static termios modes;
  static const int descriptor = fileno(screen);
  static const std::string codes = reset;
  if (tcgetattr(STDIN_FILENO, &modes) != 0) return;
  tidy_if_stopped([] {
    tcsetattr(STDIN_FILENO, TCSANOW, &modes);
    std::ignore = write(descriptor, codes.data(), codes.size());
  });
}

void ignore_broken_pipes() { std::signal(SIGPIPE, SIG_IGN); }

void survive_file_size_limit() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace sluice::os
