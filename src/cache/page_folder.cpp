#include "cache/page_folder.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <random>
#include <vector>

#include "base/error.h"
#include "base/os/file.h"
#include "base/os/identity.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWhole = ".page";
constexpr std::string_view kUnfinished = ".part";
constexpr auto kLongestWrite = std::chrono::minutes(1);  // an older unfinished file is a dead process's

constexpr int kSurveysPerQuota = 16;

// What is left to the disk's other users: a twentieth of it, up to this.
constexpr int64_t kMaxDiskMargin = int64_t{1} << 30;

Checksum checksum_of(const PageName& name, std::span<const std::span<std::byte>> pieces) {
  std::vector<std::span<const std::byte>> all{std::as_bytes(std::span(&name, 1))};
  all.insert(all.end(), pieces.begin(), pieces.end());
  return checksum(all);
}

int64_t file_bytes(std::span<const std::span<std::byte>> pieces) {
  int64_t bytes = sizeof(Checksum);
  for (const std::span<std::byte> piece : pieces) bytes += std::ssize(piece);
  return bytes;
}

bool remove_if_possible(const fs::path& path) {
  std::error_code error;
  fs::remove(path, error);
  return !error;
}

struct Entry {
  fs::path path;
  int64_t bytes = 0;
  Stamp stamp;
};

// Deletes what dead processes left unfinished, and lists the rest with the earliest stamp first.
std::vector<Entry> survey(const fs::path& folder) {
  const Stamp now = Stamp::clock::now();
  std::vector<Entry> entries;
  for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
    const bool is_whole = file.path().extension() == kWhole;
    if (!is_whole && file.path().extension() != kUnfinished) continue;
    std::error_code gone;
    const auto bytes = static_cast<int64_t>(file.file_size(gone));
    if (gone) continue;
    Stamp stamp = file.last_write_time(gone);
    if (stamp > now + kLongestWrite) stamp = Stamp::min();  // or a clock that was set back would keep it for ever
    if (!is_whole && stamp < now - kLongestWrite && remove_if_possible(file.path())) continue;
    entries.push_back({file.path(), bytes, stamp});
  }
  std::ranges::sort(entries, {}, &Entry::stamp);
  return entries;
}

}  // namespace

PageFolder::PageFolder(const fs::path& parent, int64_t quota)
    : path_(fs::absolute(parent) / ("sluice-pages-" + os::user_number())), quota_(quota) {
  os::claim_private_folder(path_);
}

fs::path PageFolder::path_of(const PageName& name) const {
  return path_ / fmt::format("{:02x}-{}{}", fmt::join(name.prefix, ""), name.pool, kWhole);
}

bool PageFolder::has(const PageName& name) const {
  std::error_code unreadable;
  return fs::exists(path_of(name), unreadable);
}

bool PageFolder::read(const PageName& name, std::span<const std::span<std::byte>> pieces) const {
  const auto is_right = [&] {
    const os::File file(path_of(name), os::File::Mode::Read);
    if (static_cast<int64_t>(file.size()) != file_bytes(pieces)) return false;
    uint64_t offset = 0;
    const bool is_cached = file.is_cached();
    for (const std::span<std::byte> piece : pieces) {
      offset += is_cached ? file.read_at(offset, piece) : file.read_directly_at(offset, piece);
    }
    Checksum stored{};
    file.read_at(offset, std::as_writable_bytes(std::span(stored)));
    return stored == checksum_of(name, pieces);
  };
  try {
    if (is_right()) return true;
  } catch (const Error&) {  // a file that cannot be read is of no more use than a wrong one
  }
  remove_if_possible(path_of(name));
  return false;
}

bool PageFolder::restamp(const PageName& name, Stamp stamp) const {
  std::error_code absent;
  fs::last_write_time(path_of(name), stamp, absent);
  return !absent;
}

// Nothing is synced: after a power cut the checksum finds what did not reach the disk.
bool PageFolder::write(const PageName& name, std::span<const std::span<std::byte>> pieces, Stamp stamp) {
  if (!fs::exists(path_)) os::claim_private_folder(path_);  // deleting it is how one clears the cache
  if (!make_room(file_bytes(pieces), stamp)) return false;
  const fs::path unfinished =
      path_of(name).replace_extension(fmt::format(".{:x}{}", std::random_device{}(), kUnfinished));
  try {
    os::File file(unfinished, os::File::Mode::UpdatePrivate);
    uint64_t offset = 0;
    for (const std::span<std::byte> piece : pieces) {
      file.write_at(offset, piece);
      offset += piece.size();
    }
    const Checksum sum = checksum_of(name, pieces);
    file.write_at(offset, std::as_bytes(std::span(sum)));
    fs::rename(unfinished, path_of(name));
  } catch (const std::exception&) {
    remove_if_possible(unfinished);
    limit_ = 0;  // so that the next write begins with a survey
    throw;
  }
  written_bytes_ += file_bytes(pieces);
  return restamp(name, stamp);
}

bool PageFolder::make_room(int64_t bytes, Stamp stamp) {
  const auto fits = [&](int64_t more) { return surveyed_bytes_ + written_bytes_ + more <= limit_; };
  if (fits(bytes) && written_bytes_ < limit_ / kSurveysPerQuota) return true;
  if (stamp <= refused_from_ && !fits(bytes)) return false;

  const std::vector<Entry> entries = survey(path_);
  surveyed_bytes_ = written_bytes_ = 0;
  for (const Entry& entry : entries) surveyed_bytes_ += entry.bytes;
  const fs::space_info disk = fs::space(path_);
  const auto margin = static_cast<int64_t>(std::min<uintmax_t>(disk.capacity / 20, kMaxDiskMargin));
  limit_ = std::min(quota_, surveyed_bytes_ + static_cast<int64_t>(disk.available) - margin);
  if (fits(bytes)) return true;

  const int64_t wanted = std::max(bytes, limit_ / kSurveysPerQuota);
  for (const Entry& entry : entries) {
    if (fits(wanted) || entry.stamp >= stamp) break;
    if (entry.path.extension() == kUnfinished) continue;  // another process is writing it
    if (remove_if_possible(entry.path)) surveyed_bytes_ -= entry.bytes;
  }
  require(bytes <= limit_ || limit_ == quota_, "the disk is nearly full");
  if (!fits(bytes)) refused_from_ = stamp;
  return fits(bytes);
}

}  // namespace sluice
