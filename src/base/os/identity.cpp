#include "base/os/identity.h"

#include <link.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <functional>
#include <system_error>

#include "base/error.h"
#include "base/os/file.h"

namespace sluice::os {

std::string user_number() { return std::to_string(geteuid()); }

void claim_private_folder(const std::filesystem::path& folder) {
  const auto refuse = [&] {
    const std::string reason = std::generic_category().message(errno);
    fail("cannot make the folder {}: {}", folder.string(), reason);
  };
  make_private_folders(folder.parent_path());
  if (mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) refuse();
  struct stat status {};
  if (lstat(folder.c_str(), &status) != 0) refuse();
  require(S_ISDIR(status.st_mode) && status.st_uid == geteuid(), "{} is not a folder of this user's own",
          folder.string());
  if ((status.st_mode & 0777) != 0700 && chmod(folder.c_str(), 0700) != 0) refuse();
}

std::vector<std::span<const std::byte>> own_code() {
  using Segments = std::vector<std::span<const std::byte>>;
  const auto visit = [](dl_phdr_info* object, size_t /*size*/, void* result) {
    Segments& segments = *static_cast<Segments*>(result);
    segments.clear();
    for (const ElfW(Phdr) & header : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
      if (header.p_type != PT_LOAD || (header.p_flags & (PF_R | PF_W)) != PF_R) continue;
      segments.emplace_back(reinterpret_cast<const std::byte*>(object->dlpi_addr + header.p_vaddr), header.p_filesz);
    }
    const auto* here = reinterpret_cast<const std::byte*>(&own_code);
    const auto holds_this_function = [&](std::span<const std::byte> segment) {
      return !std::less{}(here, segment.data()) && std::less{}(here, segment.data() + segment.size());
    };
    return std::ranges::any_of(segments, holds_this_function) ? 1 : 0;  // 1 ends the search
  };
  Segments segments;
  require(dl_iterate_phdr(visit, &segments) == 1, "the program cannot find its own code");
  return segments;
}

}  // namespace sluice::os
