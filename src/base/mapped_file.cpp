#include "base/mapped_file.h"

#include <utility>

#include "base/os/file.h"

namespace sluice {

MappedFile::MappedFile(const std::filesystem::path& path) : MappedFile(os::File(path, os::File::Mode::Read)) {}

MappedFile::MappedFile(const os::File& file) : bytes_(file.map()) {}

MappedFile::MappedFile(MappedFile&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}

MappedFile& MappedFile::operator=(MappedFile&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  return *this;
}

MappedFile::~MappedFile() { os::unmap(bytes_); }

void MappedFile::release(std::span<const std::byte> part) const { os::release_pages(bytes_, part); }

}  // namespace sluice
