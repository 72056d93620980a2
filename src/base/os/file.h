#pragma once

// What files can do beyond <filesystem> and <fstream>. Every failure is an Error that names the file.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

#include "base/os/descriptor.h"

namespace sluice::os {

class File {
 public:
  enum class Mode {
    Read,           // a regular file that exists
    Update,         // read and written, and made if absent
    UpdatePrivate,  // the same, and made for its owner alone
  };

  // Of the address, the offset and the length in a direct read.
  static constexpr size_t kDirectAlignment = 4096;

  // Any write changes it.
  struct Version {
    uint64_t size = 0;
    int64_t seconds = 0;
    int64_t nanoseconds = 0;

    bool operator==(const Version&) const = default;
  };

  File(std::filesystem::path path, Mode mode);
  // An empty file in RAM, which ends with its last handle or mapping.
  static File in_memory(const char* name);

  const std::filesystem::path& path() const { return path_; }
  uint64_t size() const;
  Version version() const;
  bool is_deleted() const;

  // Returns how many bytes it read, which is fewer than asked only at the file's end.
  size_t read_at(uint64_t offset, std::span<std::byte> bytes) const;
  // The same, but straight from the disk as far as the file system and kDirectAlignment allow. That is quicker unless
  // the system has the file cached.
  size_t read_directly_at(uint64_t offset, std::span<std::byte> bytes) const;
  bool is_cached() const;
  // Starts to fetch these bytes from the disk, and does not wait for them.
  void read_ahead(uint64_t offset, size_t bytes) const;
  void write_at(uint64_t offset, std::span<const std::byte> bytes);
  void resize(uint64_t size);
  // Returns once what was written is on the disk.
  void sync();
  // False if another handle holds the advisory lock, which closing releases. A file system without locks grants it.
  bool try_lock();
  // Waits for that lock.
  void lock();

  // The whole file, read-only. It outlives the handle, until `unmap`.
  std::span<const std::byte> map() const;

 private:
  File(std::filesystem::path path, int descriptor);
  int64_t checked(std::string_view action, int64_t result) const;

  std::filesystem::path path_;
  Descriptor descriptor_;
};

void unmap(std::span<const std::byte> mapping);

// Takes `part` of a file's `mapping`, and its neighbours, out of resident memory. A later read finds them in the file.
void release_pages(std::span<const std::byte> mapping, std::span<const std::byte> part);

// To open such a pipe for writing would wait.
bool is_pipe_without_reader(const std::filesystem::path& path);

// Makes those of the folder and its ancestors that are absent, for their owner alone. Returns whether it now exists.
bool make_private_folders(const std::filesystem::path& folder);

}  // namespace sluice::os
