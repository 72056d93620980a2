#include "base/os/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/error.h"

namespace sluice::os {
namespace {

int open_file(const std::filesystem::path& path, File::Mode mode) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  if (mode == File::Mode::Read) return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  return open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, mode == File::Mode::UpdatePrivate ? 0600 : 0666);
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

File::File(std::filesystem::path path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}

File::File(std::filesystem::path path, Mode mode) : path_(std::move(path)), descriptor_(open_file(path_, mode)) {
  checked(mode == Mode::Read ? "open" : "write", descriptor_.number());
  struct stat status {};
  checked("examine", fstat(descriptor_.number(), &status));
  require(S_ISREG(status.st_mode), "{} is not a regular file", path_.string());
}

File File::in_memory(const char* name) {
  File file(name, memfd_create(name, MFD_CLOEXEC));
  file.checked("make room for", file.descriptor_.number());
  return file;
}

int64_t File::checked(std::string_view action, int64_t result) const {
  if (result >= 0) return result;
  const std::string reason = std::generic_category().message(errno);
  fail("cannot {} {}: {}", action, path_.string(), reason);
}

uint64_t File::size() const {
  struct stat status {};
  checked("examine", fstat(descriptor_.number(), &status));
  return status.st_size;
}

File::Version File::version() const {
  struct stat status {};
  checked("examine", fstat(descriptor_.number(), &status));
  return {static_cast<uint64_t>(status.st_size), status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

bool File::is_deleted() const {
  struct stat status {};
  checked("examine", fstat(descriptor_.number(), &status));
  return status.st_nlink == 0;
}

size_t File::read_at(uint64_t offset, std::span<std::byte> bytes) const {
  size_t done = 0;
  while (done < bytes.size()) {
    const auto at = static_cast<off_t>(offset + done);
    const int64_t count = checked("read", pread(descriptor_.number(), &bytes[done], bytes.size() - done, at));
    if (count == 0) break;
    done += count;
  }
  return done;
}

void File::read_ahead(uint64_t offset, size_t bytes) const {
  posix_fadvise(descriptor_.number(), static_cast<off_t>(offset), static_cast<off_t>(bytes), POSIX_FADV_WILLNEED);
}

size_t File::read_directly_at(uint64_t offset, std::span<std::byte> bytes) const {
  const int file = descriptor_.number();
  const int flags = fcntl(file, F_GETFL);
  const bool is_aligned = (reinterpret_cast<uintptr_t>(bytes.data()) | offset) % kDirectAlignment == 0;
  size_t done = 0;
  if (is_aligned && fcntl(file, F_SETFL, flags | O_DIRECT) == 0) {
    const size_t whole_blocks = round_down(bytes.size(), kDirectAlignment);
    done = std::max<ssize_t>(0, pread(file, bytes.data(), whole_blocks, static_cast<off_t>(offset)));
    checked("read", fcntl(file, F_SETFL, flags));
  }
  return done + read_at(offset + done, bytes.subspan(done));
}

bool File::is_cached() const {
  const std::span<const std::byte> mapping = map();
  std::vector<unsigned char> pages(ceil_div(mapping.size(), static_cast<size_t>(sysconf(_SC_PAGESIZE))));
  const bool is_known = mincore(const_cast<std::byte*>(mapping.data()), mapping.size(), pages.data()) == 0;
  unmap(mapping);
  return !is_known || std::ranges::all_of(pages, [](unsigned char page) { return page % 2 == 1; });
}

void File::write_at(uint64_t offset, std::span<const std::byte> bytes) {
  for (size_t done = 0; done < bytes.size();) {
    const auto at = static_cast<off_t>(offset + done);
    done += checked("write", pwrite(descriptor_.number(), &bytes[done], bytes.size() - done, at));
  }
}

void File::resize(uint64_t size) { checked("write", ftruncate(descriptor_.number(), static_cast<off_t>(size))); }

void File::sync() { checked("write", fdatasync(descriptor_.number())); }

bool File::try_lock() { return flock(descriptor_.number(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK; }

void File::lock() {
  while (flock(descriptor_.number(), LOCK_EX) != 0 && errno == EINTR) continue;
}

std::span<const std::byte> File::map() const {
  const size_t bytes = size();
  if (bytes == 0) return {};
  const void* address = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, descriptor_.number(), 0);
  checked("map", address == MAP_FAILED ? -1 : 0);
  return {static_cast<const std::byte*>(address), bytes};
}

void unmap(std::span<const std::byte> mapping) {
  if (!mapping.empty()) munmap(const_cast<std::byte*>(mapping.data()), mapping.size());
}

void release_pages(std::span<const std::byte> mapping, std::span<const std::byte> part) {
  // Reading one page of a file may map this much around it.
  constexpr uintptr_t kFaultAround = 2 << 20;
  const auto begin = reinterpret_cast<uintptr_t>(mapping.data());
  const auto address = reinterpret_cast<uintptr_t>(part.data());
  const uintptr_t first = std::max(begin, round_down(address, kFaultAround));
  const uintptr_t last = std::min(begin + mapping.size(), round_up(address + part.size(), kFaultAround));
  if (first < last) madvise(const_cast<std::byte*>(mapping.data()) + (first - begin), last - first, MADV_DONTNEED);
}

bool is_pipe_without_reader(const std::filesystem::path& path) {
  const Descriptor trial(open(path.c_str(), O_WRONLY | O_CLOEXEC | O_NONBLOCK));
  return trial.number() < 0 && errno == ENXIO;
}

bool make_private_folders(const std::filesystem::path& folder) {
  std::filesystem::path made;
  for (const std::filesystem::path& part : folder) {
    made /= part;
    mkdir(made.c_str(), 0700);
  }
  std::error_code unreadable;
  return std::filesystem::is_directory(folder, unreadable);
}

}  // namespace sluice::os
