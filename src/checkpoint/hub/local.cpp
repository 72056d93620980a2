// Finding, listing and deleting the models that the cache holds.

#include "checkpoint/hub/local.h"

#include <algorithm>
#include <set>

#include "base/strings.h"
#include "checkpoint/hub/environment.h"
#include "checkpoint/hub/listing.h"
#include "checkpoint/hub/selection.h"

namespace sluice::hub {
namespace {

namespace fs = std::filesystem;

std::optional<Selection> try_select(const Reference& reference, const FileSizes& files) try {
  return select_files(reference, files);
} catch (const Error&) {
  return std::nullopt;
}

std::optional<CachedModel> find_in_snapshot(const Reference& reference, const fs::path& snapshot) try {
  const FileSizes files = files_in(snapshot);
  const Selection selection = select_files(reference, files);
  std::set<std::string> needed = selection.sharded ? read_shard_names(snapshot / kShardIndex) : std::set<std::string>();
  needed.insert(selection.files.begin(), selection.files.end());
  CachedModel found{reference.text(), {selection.gguf.empty() ? snapshot : snapshot / selection.gguf}};
  if (!selection.head.empty()) found.model.head = snapshot / selection.head;
  if (!selection.block_drafter.empty()) found.model.block_drafter = snapshot / selection.block_drafter;
  if (!selection.mmproj.empty()) found.model.mmproj = snapshot / selection.mmproj;
  for (const std::string& name : needed) {
    if (!files.contains(name)) return std::nullopt;
    found.bytes += files.at(name);
  }
  return found;
} catch (const Error&) {
  return std::nullopt;
}

void list_repository(const RepositoryCache& cache, const std::string& repository, std::vector<CachedModel>& models) {
  std::set<std::string> names;
  for (const fs::path& snapshot : cache.snapshots()) {
    for (const std::string& name : gguf_models(files_in(snapshot))) names.insert(name);
  }
  for (const std::string& name : names) {
    const std::optional<CachedModel> exact = find_cached(cache, {repository, name});
    if (!exact) continue;
    // By its quantization alone, unless another file answers to that.
    const std::optional<CachedModel> brief = find_cached(cache, {repository, quant_of(name)});
    models.push_back(brief && brief->model.path == exact->model.path ? *brief : *exact);
  }
  if (!names.empty()) return;
  if (const std::optional<CachedModel> folder = find_cached(cache, {repository})) models.push_back(*folder);
}

// Links take no room.
uint64_t bytes_under(const fs::path& folder) {
  uint64_t bytes = 0;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder, absent)) {
    if (!entry.is_symlink() && entry.is_regular_file()) bytes += entry.file_size();
  }
  return bytes;
}

// Deletes the names from every snapshot, and then those of their blobs that no other name leads to.
void remove_files(const RepositoryCache& cache, const std::vector<std::string>& names) {
  std::set<fs::path> hashes;
  for (const fs::path& snapshot : cache.snapshots()) {
    for (const std::string& name : names) {
      if (fs::is_symlink(snapshot / name)) hashes.insert(fs::read_symlink(snapshot / name).filename());
      fs::remove(snapshot / name);
    }
  }
  for (const fs::path& snapshot : cache.snapshots()) {
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(snapshot)) {
      if (entry.is_symlink()) hashes.erase(fs::read_symlink(entry).filename());
    }
  }
  for (const fs::path& hash : hashes) fs::remove(cache.blob(hash.string()));
}

void remove_quantization(const RepositoryCache& cache, const Reference& reference) {
  FileSizes files;
  for (const fs::path& snapshot : cache.snapshots()) files.merge(files_in(snapshot));
  const std::optional<CachedModel> listed = find_cached(cache, reference);
  std::optional<Selection> selection;
  // What `list` shows by that name comes first, and then a split model that lacks some of its parts.
  for (const fs::path& snapshot : cache.snapshots()) {
    const std::optional<CachedModel> found = find_in_snapshot(reference, snapshot);
    if (!selection && (!listed || found)) selection = try_select(reference, files_in(snapshot));
  }
  require(selection.has_value(), "{} is not in the cache; `sluice list` shows what is", reference.text());
  for (const std::string& name : selection->files) files.erase(name);
  for (const std::string& companion : {selection->head, selection->block_drafter, selection->mmproj}) {
    if (gguf_models(files).empty() && !companion.empty()) selection->files.push_back(companion);
  }
  remove_files(cache, selection->files);
}

}  // namespace

void fail_using(const fs::filesystem_error& error) {
  fail("cannot use {}: {}", error.path1().string(), error.code().message());
}

std::optional<CachedModel> find_cached(const RepositoryCache& cache, const Reference& reference) {
  for (const fs::path& snapshot : cache.snapshots()) {
    if (std::optional<CachedModel> found = find_in_snapshot(reference, snapshot)) return found;
  }
  return std::nullopt;
}

fs::path mmproj_beside(const fs::path& model) {
  if (model.extension() != ".gguf") return {};
  FileSizes files;
  std::error_code unreadable;
  for (const fs::directory_entry& entry : fs::directory_iterator(model.parent_path(), unreadable)) {
    files[entry.path().filename()] = entry.file_size(unreadable);
  }
  const std::string name = find_own_mmproj(model.filename().string(), files);
  return name.empty() ? fs::path() : model.parent_path() / name;
}

std::vector<CachedModel> cached_models() try {
  const fs::path root = cache_folder();
  std::vector<CachedModel> models;
  for (const std::string& repository : repositories_in(root)) list_repository({root, repository}, repository, models);
  std::ranges::sort(models, {}, &CachedModel::reference);
  return models;
} catch (const fs::filesystem_error& error) {
  fail_using(error);
}

uint64_t remove_cached(std::string_view text) try {
  text = trim_spaces(text);
  const Reference reference = Reference::parse(text);
  const RepositoryCache cache(cache_folder(), reference.repository);
  require(fs::exists(cache.folder()), "{} is not in the cache; `sluice list` shows what is", reference.repository);
  const uint64_t before = bytes_under(cache.folder());
  require(!text.ends_with(':'), "'{}' has no QUANT after its colon", text);  // as from an unset variable
  if (reference.text() == reference.repository && !text.ends_with(":latest")) {
    require(text.ends_with(reference.repository), "'{}' is no model; to delete all of its repository, name {}", text,
            reference.repository);
    fs::remove_all(cache.folder());
  } else {
    remove_quantization(cache, reference);
  }
  return before - std::min(before, bytes_under(cache.folder()));
} catch (const fs::filesystem_error& error) {
  fail_using(error);
}

}  // namespace sluice::hub
