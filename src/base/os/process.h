#pragma once

// This process: its numbers, terminal, clock, libraries and processor.

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <ctime>
#include <string_view>

namespace sluice::os {

// No other running thread on this machine has the same, so it can name a temporary file.
int64_t thread_id();

// A standard stream that is closed stays unusable, but its number cannot pass to a file or socket.
void hold_standard_streams();

bool is_terminal(std::FILE* stream);

// Whether standard input has something to read, or has ended, within that time.
bool await_standard_input(std::chrono::milliseconds patience);

// Gives up, and returns false, if standard error has no room for as long as `patience`.
bool write_standard_error(std::string_view text, std::chrono::milliseconds patience);

// Makes the C library's wide characters UTF-8, whatever the user's locale says.
void use_utf8_characters();

std::tm local_time(std::time_t time);

// Null if the shared library is not installed. It stays loaded.
void* load_library(const char* name);
void* find_symbol(void* library, const char* name);

// Whether this is an ARM processor with the int8 dot product instructions.
bool has_arm_dot_product();
// The same for x86 without AVX-512. Clang 14's __builtin_cpu_supports does not know it.
bool has_avx_vnni();
// Whether the processor has AMX's int8 products, and the system lets this process use them, which it has to ask for.
bool obtain_amx();

}  // namespace sluice::os
