#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace sluice::hub {

// A file's content, as the hub lists it.
struct Blob {
  uint64_t size = 0;
  std::string hash;  // in hexadecimal: SHA-256 for a large file, and git's SHA-1 for another
};

// A file open for reading and writing, made if absent.
class OpenFile {
 public:
  explicit OpenFile(std::filesystem::path path);
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile();

  int descriptor() const { return descriptor_; }
  // Passes on a system call's result, or fails with its error.
  int64_t checked(int64_t result) const;

 private:
  std::filesystem::path path_;
  int descriptor_;
};

// Waits for the lock that huggingface_hub takes too, calling `while_waiting` now and then. Closing releases it.
std::unique_ptr<OpenFile> lock_file(const std::filesystem::path& path, const std::function<void()>& while_waiting);

// A blob on its way to disk, hashed as it arrives. It continues from what the file already holds.
// On some cluster file systems a lock excludes nobody. So each byte is written at its own offset and none of the blob
// is ever cut off: two writers then store the same bytes twice.
class PartialBlob {
 public:
  PartialBlob(const std::filesystem::path& path, Blob blob, const std::function<void()>& while_reading);

  uint64_t size() const { return size_; }
  void append(std::string_view bytes);
  void restart();
  // Whether the file holds the blob and nothing else; if so it is on the disk. Only restart() may follow.
  bool verify();

 private:
  void start_hash();

  OpenFile file_;
  Blob blob_;
  uint64_t size_ = 0;
  std::shared_ptr<evp_md_ctx_st> hash_;
};

}  // namespace sluice::hub
