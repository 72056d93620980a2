#include "checkpoint/hub/listing.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "checkpoint/hub/selection.h"

namespace sluice::hub {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxPageBytes = 32 << 20;
constexpr int kMaxPages = 100;

bool is_hash(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

void add_file(const Json& entry, Listing& listing) {
  if (entry.at("type") != "file") return;
  const auto name = entry.at("path").get<std::string>();
  require(is_safe_name(name), "the hub lists a file with the unsafe name {}", entry.at("path").dump());
  const bool large = entry.contains("lfs") && entry["lfs"].is_object();
  const Json& content = large ? entry["lfs"] : entry;
  const auto hash = content.at("oid").get<std::string>();
  const uint64_t size = content.at("size").get_ref<const Json::number_unsigned_t&>();  // get would cast a fraction
  listing.files[name] = {size, is_hash(hash, large ? 64 : 40) ? hash : ""};
}

}  // namespace

void require_success(const Response& response, const std::string& repository) {
  require(!response.token_refused || (response.status != 401 && response.status != 403),
          "the hub refused {} (HTTP {}), and does not accept your token: if the name is right, renew HF_TOKEN or log "
          "in again",
          repository, response.status);
  // The hub answers 401 for a repository that does not exist, too.
  require(response.status != 401 && response.status != 403,
          "the hub refused {} (HTTP {}): check the name, and if it is private or gated, get access and set HF_TOKEN",
          repository, response.status);
  require(response.status != 404, "the hub does not have {} (HTTP 404): check the name", repository);
  require(response.ok(), "the hub answered with HTTP {} for {}", response.status, repository);
}

Listing fetch_listing(HttpClient& client, const std::string& endpoint, const std::string& repository,
                      long limit_seconds) try {
  std::string next_page;
  const auto get = [&](const std::string& url) {
    std::string body;
    const auto collect = [&](uint64_t /*at*/, std::string_view bytes) {
      require((body += bytes).size() <= kMaxPageBytes, "the hub's description of {} is too long", repository);
    };
    const Response response = client.get({.url = url, .limit_seconds = limit_seconds, .on_bytes = collect});
    require_success(response, repository);
    next_page = response.next_page;
    return Json::parse(body);
  };

  const std::string api = fmt::format("{}/api/models/{}", endpoint, repository);
  Listing listing{get(api + "/revision/main").at("sha").get<std::string>()};
  require(is_hash(listing.commit, 40), "the hub names no valid commit for {}", repository);
  next_page = fmt::format("{}/tree/{}?recursive=true", api, listing.commit);
  for (int page = 0; !next_page.empty(); ++page) {
    require(page < kMaxPages, "{} has too many files", repository);
    for (const Json& entry : get(next_page)) add_file(entry, listing);
  }
  return listing;
} catch (const Json::exception&) {
  fail("{} does not answer as a model hub does: check HF_ENDPOINT and any proxy", endpoint);
}

std::set<std::string> read_shard_names(const std::filesystem::path& index) try {
  const Json document = Json::parse(std::string(std::istreambuf_iterator<char>(std::ifstream(index).rdbuf()), {}));
  std::set<std::string> names;
  for (const Json& name : document.at("weight_map")) {
    require(is_safe_name(name.get<std::string>()), "{} has the unsafe name {}", kShardIndex, name.dump());
    names.insert(name.get<std::string>());
  }
  return names;
} catch (const Json::exception&) {
  fail("{} is not an index of safetensors files", index.string());
}

}  // namespace sluice::hub
