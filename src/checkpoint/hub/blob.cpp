#include "checkpoint/hub/blob.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace sluice::hub {
namespace {

struct stat status_of(const OpenFile& file) {
  struct stat status {};
  file.checked(fstat(file.descriptor(), &status));
  return status;
}

}  // namespace

OpenFile::OpenFile(std::filesystem::path path) : path_(std::move(path)) {
  std::filesystem::create_directories(path_.parent_path());
  descriptor_ = static_cast<int>(checked(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)));
}

OpenFile::~OpenFile() { close(descriptor_); }

int64_t OpenFile::checked(int64_t result) const {
  if (result < 0) fail("cannot write {}: {}", path_.string(), std::generic_category().message(errno));
  return result;
}

std::unique_ptr<OpenFile> lock_file(const std::filesystem::path& path, const std::function<void()>& while_waiting) {
  for (;; while_waiting()) {
    auto file = std::make_unique<OpenFile>(path);
    if (flock(file->descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) continue;
    if (status_of(*file).st_nlink > 0) return file;  // its last holder may have deleted it
  }
}

PartialBlob::PartialBlob(const std::filesystem::path& path, Blob blob, const std::function<void()>& while_reading)
    : file_(path), blob_(std::move(blob)), hash_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  start_hash();
  std::string buffer(size_t{1} << 20, '\0');
  while (const int64_t count = file_.checked(read(file_.descriptor(), buffer.data(), buffer.size()))) {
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
  while (!bytes.empty()) {
    const int64_t count =
        file_.checked(pwrite(file_.descriptor(), bytes.data(), bytes.size(), static_cast<off_t>(size_)));
    bytes.remove_prefix(count);
    size_ += count;
  }
}

void PartialBlob::restart() {
  const auto whole = static_cast<off_t>(blob_.size);
  if (status_of(file_).st_size > whole) file_.checked(ftruncate(file_.descriptor(), whole));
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
  if (hash != blob_.hash || std::cmp_not_equal(status_of(file_).st_size, blob_.size)) return false;
  file_.checked(fdatasync(file_.descriptor()));
  return true;
}

}  // namespace sluice::hub
