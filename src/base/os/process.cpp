#include "base/os/process.h"

#include <dlfcn.h>
#include <langinfo.h>
#include <sys/auxv.h>
#include <unistd.h>

#include <clocale>
#include <string_view>

namespace sluice::os {

int64_t thread_id() { return gettid(); }

bool is_terminal(std::FILE* stream) { return isatty(fileno(stream)) != 0; }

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

}  // namespace sluice::os
