#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

#include "cache/page_mover.h"

namespace sluice {

// Pages as files, in a folder that other processes may use at the same time. A file holds a page's bytes, then a
// checksum of its name and those bytes. It is written under another name and then renamed, and its stamp is its time
// of modification, so the folder needs no index and no lock.
class PageFolder {
 public:
  // It uses a folder of its own within `parent`. Fails if that cannot be made, or is another user's.
  PageFolder(const std::filesystem::path& parent, int64_t quota);

  const std::filesystem::path& path() const { return path_; }

  // Any thread may call these two.
  bool has(const PageName& name) const;
  // False if the file is absent or wrong. A wrong one is deleted.
  bool read(const PageName& name, std::span<const std::span<std::byte>> pieces) const;

  // One thread at a time may call these two. Each returns whether the page is now there.
  bool restamp(const PageName& name, Stamp stamp) const;
  // Pages with earlier stamps make way for it. Fails if the disk does.
  bool write(const PageName& name, std::span<const std::span<std::byte>> pieces, Stamp stamp);

 private:
  std::filesystem::path path_of(const PageName& name) const;
  bool make_room(int64_t bytes, Stamp stamp);

  std::filesystem::path path_;
  int64_t quota_;

  // As of the last survey of the folder, which other processes may since have changed.
  int64_t limit_ = 0;  // the quota, or less if the disk is nearly full
  int64_t surveyed_bytes_ = 0;
  int64_t written_bytes_ = 0;          // since
  Stamp refused_from_ = Stamp::min();  // there was no room for this stamp, and so there is none for earlier ones
};

}  // namespace sluice
