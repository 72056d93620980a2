#pragma once

#include <atomic>
#include <cstdio>
#include <string>

#include "base/os/socket.h"

namespace sluice::os {

// SIGTERM, SIGINT and SIGHUP then end the process even if it is a container's first.
void end_if_stopped();

// From the first call on, SIGTERM or SIGINT raises this flag, and a second signal ends the process at once.
const Flag& stop_signal();
void ignore_second_signal();

// From the first call on, Ctrl-C sets this, and ends a read of the terminal.
std::atomic<bool>& catch_interrupts();
// Ends the process as an uncaught Ctrl-C does, so that the script which started it stops too.
void exit_interrupted();

// If a signal to stop ends the process, this file is deleted first. A process has one such file.
void delete_if_stopped(const std::string& path);
// Or instead, the terminal gets back the modes that it has now, and `reset` is written to `screen`.
void restore_terminal_if_stopped(std::FILE* screen, const std::string& reset);

// A write to a pipe whose reader has gone then fails, and does not end the process.
void ignore_broken_pipes();
// Likewise a write past the limit on a file's size, but only by the calling thread.
void survive_file_size_limit();

}  // namespace sluice::os
