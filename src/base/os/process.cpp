#include "base/os/process.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <langinfo.h>
#include <poll.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <algorithm>
#include <cerrno>
#include <climits>
#include <clocale>

namespace sluice::os {

int64_t thread_id() { return gettid(); }

void hold_standard_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", stream == STDIN_FILENO ? O_WRONLY : O_RDONLY);
  }
}

bool is_terminal(std::FILE* stream) { return isatty(fileno(stream)) != 0; }

bool await_standard_input(std::chrono::milliseconds patience) {
  pollfd watched{STDIN_FILENO, POLLIN};
  return poll(&watched, 1, static_cast<int>(patience.count())) != 0;
}

bool write_standard_error(std::string_view text, std::chrono::milliseconds patience) {
  while (!text.empty()) {
    pollfd watched{STDERR_FILENO, POLLOUT};
    const int ready = poll(&watched, 1, static_cast<int>(patience.count()));
    if (ready == 0) return false;
    // A pipe that has room takes PIPE_BUF bytes without waiting.
    const ssize_t written = ready < 0 ? -1 : write(STDERR_FILENO, text.data(), std::min<size_t>(text.size(), PIPE_BUF));
    if (written < 0 && errno != EINTR) return false;
    text.remove_prefix(std::max<ssize_t>(written, 0));
  }
  return true;
}

void use_utf8_characters() {
  std::setlocale(LC_CTYPE, "");
  if (std::string_view(nl_langinfo(CODESET)) != "UTF-8") std::setlocale(LC_CTYPE, "C.UTF-8");
}

std::tm local_time(std::time_t time) {
  std::tm local{};
  localtime_r(&time, &local);
  return local;
}

void* load_library(const char* name) { return dlopen(name, RTLD_NOW | RTLD_LOCAL); }

void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

bool has_arm_dot_product() {
#if defined(__aarch64__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

bool has_avx_vnni() {
#ifdef __x86_64__
  unsigned eax = 0;
  unsigned unused = 0;
  return __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) != 0 && (eax & bit_AVXVNNI) != 0;
#else
  return false;
#endif
}

bool obtain_amx() {
#ifdef __x86_64__
  constexpr unsigned kAmxInt8 = 1U << 25;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack
  constexpr int kTileData = 18;
  unsigned edx = 0;
  unsigned unused = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &edx) != 0 && (edx & kAmxInt8) != 0 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace sluice::os
