#include "checkpoint/hub/hub.h"

#include <algorithm>
#include <chrono>
#include <optional>
#include <thread>

#include "base/log.h"
#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/listing.h"
#include "checkpoint/hub/selection.h"

namespace sluice::hub {
namespace {

namespace fs = std::filesystem;

constexpr long kUpdateCheckSeconds = 3;  // how long a cached model waits for the hub
constexpr int kMaxRetries = 4;           // in a row that bring no new bytes
constexpr int kMaxWaitSeconds = 300;     // the hub's window for rate limits
constexpr int kTicksPerSecond = 10;

fs::path model_path(const fs::path& snapshot, const Selection& selection) {
  return selection.gguf.empty() ? snapshot : snapshot / selection.gguf;
}

[[noreturn]] void fail_using(const fs::filesystem_error& error) {
  fail("cannot use {}: {}", error.path1().string(), error.code().message());
}

bool has_size(const fs::path& path, uint64_t size) {
  std::error_code absent;
  return fs::file_size(path, absent) == size && !absent;
}

std::optional<fs::path> find_in_snapshot(const Reference& reference, const fs::path& snapshot) try {
  const std::set<std::string> names = files_in(snapshot);
  const Selection selection = select_files(reference, names);
  std::set<std::string> needed = selection.sharded ? read_shard_names(snapshot / kShardIndex) : std::set<std::string>();
  needed.insert(selection.files.begin(), selection.files.end());
  if (!std::includes(names.begin(), names.end(), needed.begin(), needed.end())) return std::nullopt;
  return model_path(snapshot, selection);
} catch (const Error&) {
  return std::nullopt;
}

class Pull {
 public:
  Pull(std::string_view reference, const PullOptions& options)
      : reference_(Reference::parse(reference)), options_(options) {}

  fs::path run() {
    const std::optional<fs::path> cached = find_cached();
    if (environment_.offline) {
      if (cached) return *cached;
      fail("{}{}{} is not in the cache at {}, and HF_HUB_OFFLINE is set", reference_.repository,
           reference_.quant.empty() ? "" : ":", reference_.quant, environment_.cache.string());
    }
    if (!cached) {
      retry([&] { list(0); }, [] { return 0; });
      return download_model();
    }
    try {
      list(kUpdateCheckSeconds);
      return download_model();
    } catch (const Cancelled&) {
      throw;
    } catch (const Error& error) {
      log::warn("{}; using the cached {}", error.what(), cached->string());
      return *cached;
    }
  }

 private:
  std::optional<fs::path> find_cached() const {
    for (const fs::path& snapshot : cache_.snapshots()) {
      if (std::optional<fs::path> path = find_in_snapshot(reference_, snapshot)) return path;
    }
    return std::nullopt;
  }

  void list(long limit_seconds) {
    listing_ = fetch_listing(client_, environment_.endpoint, reference_.repository, limit_seconds);
  }

  fs::path download_model() try {
    std::set<std::string> names;
    for (const auto& file : listing_.files) names.insert(file.first);
    const Selection selection = select_files(reference_, names);
    const fs::path snapshot = cache_.snapshot(listing_.commit);
    fetch_all(selection.files);
    if (selection.sharded) {
      const std::set<std::string> shards = read_shard_names(snapshot / kShardIndex);
      fetch_all({shards.begin(), shards.end()});
    }
    cache_.set_main(listing_.commit);
    return model_path(snapshot, selection);
  } catch (const fs::filesystem_error& error) {
    fail_using(error);
  }

  void fetch_all(const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      require(listing_.files.contains(name), "{} lacks the file {}", reference_.repository, name);
      require(!listing_.files.at(name).hash.empty(),
              "the hub withholds the hash of {}: if {} is gated, get access and set HF_TOKEN", name,
              reference_.repository);
    }
    require_room(names);
    for (const std::string& name : names) fetch(name, listing_.files.at(name));
  }

  bool is_present(const std::string& name, const Blob& blob) const {
    return has_size(cache_.snapshot(listing_.commit) / name, blob.size);
  }

  // For all the files at once, so that a split model does not fill the disk before it fails.
  void require_room(const std::vector<std::string>& names) const {
    uint64_t needed = 0;
    for (const std::string& name : names) {
      const Blob& blob = listing_.files.at(name);
      if (is_present(name, blob) || has_size(cache_.blob(blob.hash), blob.size)) continue;
      std::error_code absent;
      const uint64_t begun = fs::file_size(cache_.partial_blob(blob.hash), absent);
      needed += blob.size - (absent ? 0 : std::min(begun, blob.size));
    }
    if (needed == 0) return;
    fs::create_directories(cache_.blob(""));
    const fs::space_info space = fs::space(cache_.blob(""));
    require(needed <= space.available || space.capacity == 0,  // some network drives do not tell
            "{} needs {} MiB more, but {} has {} MiB free; HF_HOME moves the cache", reference_.repository,
            needed >> 20, environment_.cache.string(), space.available >> 20);
  }

  void fetch(const std::string& name, const Blob& blob) {
    if (is_present(name, blob)) return;
    bool announced = false;
    const auto lock = lock_file(cache_.lock_file(blob.hash), [&] {
      if (!std::exchange(announced, true)) log::info("waiting for another download of {}", name);
      pause(1);
    });
    if (is_present(name, blob)) return;
    if (!has_size(cache_.blob(blob.hash), blob.size)) download(name, blob);
    cache_.link(listing_.commit, name, blob.hash);
  }

  void download(const std::string& name, const Blob& blob) {
    const fs::path path = cache_.partial_blob(blob.hash);
    PartialBlob partial(path, blob, [&] { check_cancelled(); });
    while (true) {
      const uint64_t resumed = partial.size();
      retry([&] { transfer(name, blob, resumed, partial); }, [&] { return partial.size(); });
      if (partial.verify()) break;
      partial.restart();
      if (resumed > 0) continue;  // the bytes that were already there may be the wrong ones
      fs::remove(path);
      fail("{} does not match the hub's hash, so it was discarded; try again", name);
    }
    // Where locks do not hold, another pull may have finished first.
    std::error_code error;
    if (!has_size(cache_.blob(blob.hash), blob.size)) fs::rename(path, cache_.blob(blob.hash), error);
    require(has_size(cache_.blob(blob.hash), blob.size), "cannot rename {}: {}", path.string(), error.message());
  }

  void transfer(const std::string& name, const Blob& blob, uint64_t resumed, PartialBlob& partial) {
    const auto store = [&](uint64_t at, std::string_view bytes) {
      if (at == 0) partial.restart();
      require(bytes.size() <= blob.size - at, "the hub sent more than the {} bytes it lists for {}", blob.size, name);
      partial.append(bytes);
      if (options_.on_progress) options_.on_progress({name, partial.size(), blob.size, std::min(resumed, at)});
    };
    if (partial.size() == blob.size) return;
    const std::string url = fmt::format("{}/{}/resolve/{}/{}", environment_.endpoint, reference_.repository,
                                        listing_.commit, escape_path(name));
    require_success(client_.get({.url = url, .offset = partial.size(), .on_bytes = store}), reference_.repository);
    if (partial.size() < blob.size) {
      throw NetworkError(fmt::format("the hub sent {} of the {} bytes of {}", partial.size(), blob.size, name));
    }
  }

  void retry(const std::function<void()>& attempt, const std::function<uint64_t()>& bytes_done) const {
    uint64_t most_done = bytes_done();
    for (int retries = 0;; ++retries) {
      try {
        return attempt();
      } catch (const NetworkError& error) {
        if (bytes_done() > most_done) retries = 0;
        if (retries == kMaxRetries || error.wait_seconds > kMaxWaitSeconds) throw;
        if (error.wait_seconds > 0) {
          log::info("waiting {} s for the hub's rate limit", error.wait_seconds);
          pause(error.wait_seconds * kTicksPerSecond);
        }
      }
      most_done = std::max(most_done, bytes_done());
      pause(1 << retries);
    }
  }

  void pause(int ticks) const {
    for (; ticks > 0; --ticks) {
      check_cancelled();
      std::this_thread::sleep_for(std::chrono::milliseconds(1000 / kTicksPerSecond));
    }
  }

  void check_cancelled() const {
    if (options_.cancelled && options_.cancelled()) throw Cancelled();
  }

  const Reference reference_;
  const PullOptions& options_;
  const Environment environment_ = Environment::read();
  const RepositoryCache cache_{environment_.cache, reference_.repository};
  HttpClient client_{environment_, options_.cancelled};
  Listing listing_;
};

}  // namespace

fs::path pull(std::string_view reference, const PullOptions& options) try {
  return Pull(reference, options).run();
} catch (const fs::filesystem_error& error) {
  fail_using(error);
}

}  // namespace sluice::hub
