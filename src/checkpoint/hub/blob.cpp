#include "checkpoint/hub/blob.h"

#include <openssl/evp.h>

#include <array>
#include <utility>

#include <vector>
#include "base/error.h"

namespace sluice::hub {
namespace {

os::File open_with_folders(const std::filesystem::path& path) {
  std::filesystem::create_directories(path.parent_path());
  return {path, os::File::Mode::Update};
}

}  // namespace

os::File lock_file(const std::filesystem::path& path, const std::function<void()>& while_waiting) {
  for (;; while_waiting()) {
    os::File file = open_with_folders(path);
    if (file.try_lock() && !file.is_deleted()) return file;  // its last holder may have deleted it
  }
}

PartialBlob::PartialBlob(const std::filesystem::path& path, Blob blob, const std::function<void()>& while_reading)
    : file_(open_with_folders(path)), blob_(std::move(blob)), hash_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  start_hash();
  std::vector<std::byte> buffer(size_t{1} << 20);
  while (const size_t count = file_.read_at(size_, buffer)) {
    EVP_DigestUpdate(hash_.get(), buffer.data(), count);
    size_ += count;
    while_reading();
  }
  if (size_ > blob_.size) restart();
}

void PartialBlob::start_hash() {
  const bool git = blob_.hash.size() == 40;
  require(hash_ && EVP_DigestInit_ex(hash_.get(), git ? EVP_sha1() : EVP_sha256(), nullptr) == 1,
          "libcrypto cannot compute the hash that checks a download");
  const std::string header = git ? fmt::format("blob {}{}", blob_.size, '\0') : "";
  EVP_DigestUpdate(hash_.get(), header.data(), header.size());
}

void PartialBlob::append(std::string_view bytes) {
  EVP_DigestUpdate(hash_.get(), bytes.data(), bytes.size());
  file_.write_at(size_, std::as_bytes(std::span(bytes)));
  size_ += bytes.size();
}

void PartialBlob::restart() {
  if (file_.size() > blob_.size) file_.resize(blob_.size);
  size_ = 0;
  start_hash();
}

bool PartialBlob::verify() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned digest_size = 0;
  EVP_DigestFinal_ex(hash_.get(), digest.data(), &digest_size);
  std::string hash;
  for (unsigned i = 0; i < digest_size; ++i) hash += fmt::format("{:02x}", digest[i]);
  // The hash is of what this process wrote, and another program may have appended to the file.
  if (hash != blob_.hash || file_.size() != blob_.size) return false;
  file_.sync();
  return true;
}

}  // namespace sluice::hub
