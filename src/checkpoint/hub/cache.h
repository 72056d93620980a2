#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>
#include "checkpoint/hub/selection.h"

namespace sluice::hub {

// One repository's folder in the cache that Hugging Face's tools share:
//   blobs/HASH   snapshots/COMMIT/NAME, a link to a blob   refs/main, which holds a commit
class RepositoryCache {
 public:
  RepositoryCache(const std::filesystem::path& cache, std::string repository);

  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path blob(std::string_view hash) const { return folder_ / "blobs" / hash; }
  std::filesystem::path partial_blob(const std::string& hash) const { return blob(hash + ".incomplete"); }
  std::filesystem::path lock_file(const std::string& hash) const { return locks_ / (hash + ".lock"); }
  std::filesystem::path snapshot(std::string_view commit) const { return folder_ / "snapshots" / commit; }

  // The main branch's first, then the newest first.
  std::vector<std::filesystem::path> snapshots() const;
  void link(std::string_view commit, std::string_view name, std::string_view hash) const;
  void set_main(std::string_view commit) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

// Each as OWNER/NAME.
std::vector<std::string> repositories_in(const std::filesystem::path& cache);

// A snapshot's files, less links to blobs that are gone.
FileSizes files_in(const std::filesystem::path& snapshot);

}  // namespace sluice::hub
