#include "base/os/identity.h"

#include <link.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <system_error>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/os/file.h"

namespace sluice::os {
namespace {

// A note is a header, a name and a value, and the last two are padded.
std::span<const std::byte> find_build_id(std::span<const std::byte> notes, size_t alignment) {
  for (size_t at = 0; at + sizeof(ElfW(Nhdr)) <= notes.size();) {
    const auto& note = *reinterpret_cast<const ElfW(Nhdr)*>(&notes[at]);
    const size_t value = round_up(at + sizeof note + note.n_namesz, alignment);
    if (note.n_type == NT_GNU_BUILD_ID) return notes.subspan(value, note.n_descsz);
    at = round_up(value + note.n_descsz, alignment);
  }
  return {};
}

}  // namespace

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

std::span<const std::byte> build_id() {
  const auto visit = [](dl_phdr_info* object, size_t /*size*/, void* result) {
    const std::span headers(object->dlpi_phdr, object->dlpi_phnum);
    const auto holds_this_function = [&](const ElfW(Phdr) & header) {
      return reinterpret_cast<uintptr_t>(&build_id) - (object->dlpi_addr + header.p_vaddr) < header.p_memsz;
    };
    if (std::ranges::none_of(headers, holds_this_function)) return 0;
    auto& id = *static_cast<std::span<const std::byte>*>(result);
    for (const ElfW(Phdr) & header : headers) {
      const auto* notes = reinterpret_cast<const std::byte*>(object->dlpi_addr + header.p_vaddr);
      if (header.p_type == PT_NOTE && id.empty()) id = find_build_id({notes, header.p_filesz}, header.p_align);
    }
    return 1;  // which ends the search
  };
  std::span<const std::byte> id;
  dl_iterate_phdr(visit, &id);
  require(!id.empty(), "this program was linked without --build-id, so it cannot tell its cache from another build's");
  return id;
}

}  // namespace sluice::os
