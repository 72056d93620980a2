#include "base/mapped_file.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/os/file.h"
#include "base/os/mapping_guard.h"

namespace sluice {

struct MappedFile::Source {
  explicit Source(os::File opened)
      : file(std::move(opened)), version(file.version()), bytes(file.map()), guard(bytes) {}

  os::File file;  // it stays open, because its name may pass to another file
  os::File::Version version;
  std::span<const std::byte> bytes;
  os::MappingGuard guard;
};

MappedFile::MappedFile(const std::filesystem::path& path) : MappedFile(os::File(path, os::File::Mode::Read)) {}

MappedFile::MappedFile(os::File&& file) : source_(std::make_unique<Source>(std::move(file))), bytes_(source_->bytes) {}

MappedFile::MappedFile(MappedFile&& other) noexcept
    : source_(std::move(other.source_)), bytes_(std::exchange(other.bytes_, {})) {}

MappedFile& MappedFile::operator=(MappedFile&& other) noexcept {
  std::swap(source_, other.source_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

MappedFile::~MappedFile() {
  source_.reset();  // first, so that the guard never covers addresses that have passed to another mapping
  os::unmap(bytes_);
}

void MappedFile::read_ahead(std::span<const std::byte> part) const {
  source_->file.read_ahead(part.data() - bytes_.data(), part.size());
}

void MappedFile::copy(std::span<const std::byte> part, std::byte* to) const {
  size_t done = 0;
  try {
    done = source_->file.read_at(part.data() - bytes_.data(), {to, part.size()});
  } catch (const Error&) {
    // The mapping fails likewise, which its guard notes for require_unchanged.
  }
  std::ranges::copy(part.subspan(done), to + done);
}

void MappedFile::release(std::span<const std::byte> part) const { os::release_pages(bytes_, part); }

void MappedFile::require_unchanged() const {
  const char* const path = source_->file.path().c_str();
  require(source_->file.version() == source_->version,
          "{} was changed while in use; start again, and next time replace it with mv, which leaves the old one whole",
          path);
  require(!source_->guard.has_faulted(), "{} can no longer be read; check its disk, and start again", path);
}

}  // namespace sluice
