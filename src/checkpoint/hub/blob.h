#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include "base/os/file.h"

struct evp_md_ctx_st;

namespace sluice::hub {

// A file's content, as the hub lists it.
struct Blob {
  uint64_t size = 0;
  std::string hash;  // in hexadecimal: SHA-256 for a large file, and git's SHA-1 for another
};

// Waits for the lock that huggingface_hub takes too, calling `while_waiting` now and then. Closing releases it.
os::File lock_file(const std::filesystem::path& path, const std::function<void()>& while_waiting);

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

  os::File file_;
  Blob blob_;
  uint64_t size_ = 0;
  std::shared_ptr<evp_md_ctx_st> hash_;
};

}  // namespace sluice::hub
