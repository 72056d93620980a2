#include "checkpoint/hub/cache.h"

#include <algorithm>
#include <fstream>

#include "base/error.h"
#include "base/os/process.h"
#include "checkpoint/hub/environment.h"

namespace sluice::hub {

namespace fs = std::filesystem;

constexpr std::string_view kFolderPrefix = "models--";

RepositoryCache::RepositoryCache(const fs::path& cache, std::string repository) {
  if (const size_t slash = repository.find('/'); slash != std::string::npos) repository.replace(slash, 1, "--");
  folder_ = cache / (std::string(kFolderPrefix) + repository);
  locks_ = cache / ".locks" / folder_.filename();
}

std::vector<fs::path> RepositoryCache::snapshots() const {
  const std::string main = read_word(folder_ / "refs" / "main");
  std::vector<std::pair<fs::file_time_type, fs::path>> dated;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_ / "snapshots", absent)) {
    if (!entry.is_directory()) continue;
    dated.emplace_back(entry.path().filename() == main ? fs::file_time_type::max() : entry.last_write_time(), entry);
  }
  std::sort(dated.rbegin(), dated.rend());
  std::vector<fs::path> paths(dated.size());
  std::transform(dated.begin(), dated.end(), paths.begin(), [](const auto& entry) { return entry.second; });
  return paths;
}

void RepositoryCache::link(std::string_view commit, std::string_view name, std::string_view hash) const {
  const fs::path path = snapshot(commit) / name;
  fs::create_directories(path.parent_path());
  std::error_code error;
  if (fs::equivalent(path, blob(hash), error)) return;
  fs::remove(path);
  fs::create_symlink(blob(hash).lexically_relative(path.parent_path()), path, error);
  // exFAT and some network drives have no links. Where locks do not hold, another pull may have made this one.
  if (error && error != std::errc::file_exists) fs::rename(blob(hash), path);
}

void RepositoryCache::set_main(std::string_view commit) const {
  const fs::path reference = folder_ / "refs" / "main";
  if (read_word(reference) == commit) return;
  fs::create_directories(reference.parent_path());
  const fs::path draft = folder_ / fmt::format("main.{}", os::thread_id());
  require(static_cast<bool>(std::ofstream(draft) << commit << std::flush), "cannot write {}", draft.string());
  fs::rename(draft, reference);
}

std::vector<std::string> repositories_in(const fs::path& cache) {
  std::vector<std::string> repositories;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(cache, absent)) {
    std::string name = entry.path().filename();
    if (!name.starts_with(kFolderPrefix)) continue;
    name.erase(0, kFolderPrefix.size());
    if (const size_t slash = name.find("--"); slash != std::string::npos) name.replace(slash, 2, "/");
    repositories.push_back(name);
  }
  return repositories;
}

FileSizes files_in(const fs::path& snapshot) {
  FileSizes files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(snapshot)) {
    if (entry.is_regular_file()) files[entry.path().lexically_relative(snapshot)] = entry.file_size();
  }
  return files;
}

}  // namespace sluice::hub
