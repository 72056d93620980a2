#include "checkpoint/hub/hub.h"

#include <algorithm>
#include <chrono>
#include <optional>
#include <thread>

#include <array>
#include <span>
#include <utility>
#include "base/log.h"
#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/family.h"
#include "checkpoint/hub/listing.h"
#include "checkpoint/hub/local.h"
#include "checkpoint/hub/selection.h"

namespace sluice::hub {
namespace {

namespace fs = std::filesystem;

constexpr long kUpdateCheckSeconds = 3;  // how long a cached model waits for the hub
constexpr int kMaxWaitSeconds = 300;     // the hub's window for rate limits
constexpr int kTicksPerSecond = 10;
// The ticks to wait after each failure in a row that brings no new bytes. The first are huggingface_hub's.
constexpr std::array kPatientWaits = {10, 20, 40, 80, 80};
constexpr std::array kBriefWaits = {1, 2, 4, 8};  // for a hub that has not answered at all, as when there is no network
// The store refuses to send a file of some hundred GB in one answer.
constexpr uint64_t kMaxRangeBytes = uint64_t{4} << 30;
constexpr size_t kHeaderBytes = 64 << 10;            // of a GGUF file, in which its family is looked for
constexpr std::string_view kEncoderFamily = "clip";  // of every mmproj file

// The download ended because sluice does not run the file's family.
class UnknownFamily : public Error {
 public:
  using Error::Error;
};

Reference with_file(Reference reference, const std::string& file) {
  if (!file.empty()) reference.file = file;
  return reference;
}

bool has_size(const fs::path& path, uint64_t size) {
  std::error_code absent;
  return fs::file_size(path, absent) == size && !absent;
}

class Pull {
 public:
  Pull(std::string_view reference, const PullOptions& options)
      : reference_(with_file(Reference::parse(reference), options.file)), options_(options) {}

  LocalModel run() {
    std::optional<CachedModel> cached = find_cached(cache_, reference_);
    if (cached && options_.head_is_block_drafter) cached->model.head = cached->model.block_drafter;
    if (cached && !options_.with_head) cached->model.head.clear();
    if (cached && !options_.with_mmproj) cached->model.mmproj.clear();
    if (options_.offline || environment_.offline) {
      if (cached) return cached->model;
      fail("{} is not in the cache at {}, and {}", reference_.text(), environment_.cache.string(),
           environment_.offline ? "HF_HUB_OFFLINE is set" : "the hub is not to be asked (--offline)");
    }
    if (!cached || options_.must_update) {
      retry([&] { list(0); }, [] { return 0; });
      return download_model();
    }
    try {
      list(kUpdateCheckSeconds);
      return download_model();
    } catch (const Cancelled&) {
      throw;
    } catch (const Error& error) {
      log::warn("{}; using the cached {}", error.what(), cached->model.path.string());
      return cached->model;
    }
  }

 private:
  void list(long limit_seconds) {
    listing_ = fetch_listing(client_, environment_.endpoint, reference_.repository, limit_seconds);
  }

  LocalModel download_model() try {
    FileSizes sizes;
    for (const auto& [name, blob] : listing_.files) sizes[name] = blob.size;
    const Selection selection = select_files(reference_, sizes);
    const fs::path snapshot = cache_.snapshot(listing_.commit);
    if (selection.gguf.empty()) {
      fetch_all({"config.json"});
      check_family(model_type(snapshot / "config.json"));
    }
    fetch_all(selection.files);
    if (selection.sharded) {
      const std::set<std::string> shards = read_shard_names(snapshot / kShardIndex);
      fetch_all({shards.begin(), shards.end()});
    }
    const std::string& head = options_.head_is_block_drafter ? selection.block_drafter : selection.head;
    const bool has_head = options_.with_head && !head.empty() && fetch_head(head);
    const bool has_mmproj = options_.with_mmproj && !selection.mmproj.empty();
    if (has_mmproj) fetch_all({selection.mmproj});
    for (const std::string& name : {selection.head, selection.block_drafter, selection.mmproj}) keep_if_cached(name);
    cache_.set_main(listing_.commit);  // last, so that a failure leaves the earlier snapshot in use
    return {.path = selection.gguf.empty() ? snapshot : snapshot / selection.gguf,
            .head = has_head ? snapshot / head : "",
            .mmproj = has_mmproj ? snapshot / selection.mmproj : ""};
  } catch (const fs::filesystem_error& error) {
    fail_using(error);
  }

  // A file that this run has no use for still moves on to the new snapshot, for a later one without the hub.
  void keep_if_cached(const std::string& name) {
    const auto listed = listing_.files.find(name);
    if (listed != listing_.files.end() && has_size(cache_.blob(listed->second.hash), listed->second.size)) {
      fetch(name, listed->second);
    }
  }

  // A head of a kind that sluice does not run is no reason to refuse its model.
  bool fetch_head(const std::string& name) try {
    fetch_all({name});
    return true;
  } catch (const UnknownFamily&) {
    log::info("the drafting head {} is left out, since sluice does not run its kind", name);
    return false;
  }

  void check_family(const std::optional<std::string>& family) const try {
    if (family && family != kEncoderFamily && options_.check_family) options_.check_family(*family);
  } catch (const Error& error) {
    throw UnknownFamily(error.what());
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
      try {
        while (partial.size() < blob.size) {
          retry([&] { transfer(name, blob, resumed, partial); }, [&] { return partial.size(); });
        }
      } catch (const UnknownFamily&) {
        fs::remove(path);
        throw;
      }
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

  // One request, for the rest of the file or as much as one answer may hold.
  void transfer(const std::string& name, const Blob& blob, uint64_t resumed, PartialBlob& partial) {
    std::string header;
    const auto store = [&](uint64_t at, std::string_view bytes) {
      if (at == 0) partial.restart();
      if (at == header.size() && at < kHeaderBytes) check_family(gguf_architecture(header += bytes));
      require(bytes.size() <= blob.size - at, "the hub sent more than the {} bytes it lists for {}", blob.size, name);
      partial.append(bytes);
      if (options_.on_progress) options_.on_progress({name, partial.size(), blob.size, std::min(resumed, at)});
    };
    if (partial.size() == blob.size) return;
    const std::string url = fmt::format("{}/{}/resolve/{}/{}", environment_.endpoint, reference_.repository,
                                        listing_.commit, escape_path(name));
    const uint64_t end = std::min(blob.size, partial.size() + kMaxRangeBytes);
    Request request{.url = url, .first = partial.size(), .on_bytes = store};
    if (end < blob.size) request.last = end - 1;
    require_success(client_.get(request), reference_.repository);
    if (partial.size() < end) {
      throw NetworkError(fmt::format("the hub sent {} of the {} bytes of {}", partial.size(), blob.size, name));
    }
  }

  void retry(const std::function<void()>& attempt, const std::function<uint64_t()>& bytes_done) const {
    uint64_t most_done = bytes_done();
    for (size_t failures = 0;;) {
      try {
        return attempt();
      } catch (const NetworkError& error) {
        const bool patient = error.answered || !listing_.commit.empty();
        const auto waits = patient ? std::span<const int>(kPatientWaits) : std::span<const int>(kBriefWaits);
        const bool advanced = bytes_done() > most_done;
        if (advanced) failures = 0;
        if (failures >= waits.size() || error.wait_seconds > kMaxWaitSeconds) throw;
        const int ticks = advanced ? 1 : waits[failures++];
        const int wait = error.wait_seconds > 0 ? error.wait_seconds * kTicksPerSecond : ticks;
        if (wait >= kTicksPerSecond) log::info("waiting {} s for the hub: {}", wait / kTicksPerSecond, error.what());
        pause(wait);
      }
      most_done = std::max(most_done, bytes_done());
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
  const Environment environment_ = Environment::read(options_.token);
  const RepositoryCache cache_{environment_.cache, reference_.repository};
  HttpClient client_{environment_, options_.cancelled};
  Listing listing_;
};

}  // namespace

LocalModel pull(std::string_view reference, const PullOptions& options) try {
  return Pull(reference, options).run();
} catch (const fs::filesystem_error& error) {
  fail_using(error);
}

}  // namespace sluice::hub
