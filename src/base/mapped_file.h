#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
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
  explicit MappedFile(os::File&& file);
  MappedFile(MappedFile&& other) noexcept;
  MappedFile& operator=(MappedFile&& other) noexcept;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return bytes_; }
  std::string_view text() const { return {reinterpret_cast<const char*>(bytes_.data()), bytes_.size()}; }

  // For small scattered parts. Touching one would map much around it, and these leave resident memory as it is.
  void read_ahead(std::span<const std::byte> part) const;
  void copy(std::span<const std::byte> part, std::byte* to) const;

  // Takes `part` of the bytes, and its neighbours, out of resident memory. A later read finds them in the file again.
  void release(std::span<const std::byte> part) const;

  // Fails, naming the file, if it has been written to or cut short since it was mapped. The bytes read so far may then
  // have been another file's, or zeros. Renaming or deleting it changes nothing.
  void require_unchanged() const;

 private:
  struct Source;

  std::unique_ptr<Source> source_;
  std::span<const std::byte> bytes_;
};

}  // namespace sluice
