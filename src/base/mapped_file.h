#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string_view>

namespace sluice {

namespace os {
class File;
}

// A whole regular file, mapped read-only. Its bytes stay where they are when the object moves.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  explicit MappedFile(const os::File& file);
  MappedFile(MappedFile&& other) noexcept;
  MappedFile& operator=(MappedFile&& other) noexcept;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return bytes_; }
  std::string_view text() const { return {reinterpret_cast<const char*>(bytes_.data()), bytes_.size()}; }

  // Takes `part` of the bytes, and its neighbours, out of resident memory. A later read finds them in the file again.
  void release(std::span<const std::byte> part) const;

 private:
  std::span<const std::byte> bytes_;
};

}  // namespace sluice
