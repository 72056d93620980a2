#include "engine/expert_profile.h"

#include <fstream>
#include <sstream>

#include "base/error.h"
#include "base/os/process.h"
#include "base/saved_text.h"

namespace sluice {
namespace {

constexpr std::string_view kTitle = "sluice expert profile ";
constexpr int kVersion = 1;
constexpr size_t kMaxProfileBytes = 16 << 20;  // the largest models' take under 1 MiB

}  // namespace

ExpertUsage read_expert_profile(const std::filesystem::path& path) {
  std::istringstream file(read_saved_text(path, "expert profile", kMaxProfileBytes));
  std::string title(kTitle.size(), ' ');
  int version = 0;
  file.read(title.data(), std::ssize(title)) >> version;
  require(file && title == kTitle, "{} is not an expert profile; --save-expert-profile writes one", path.string());
  require(version == kVersion, "the expert profile {} has version {}, and this sluice reads {}", path.string(), version,
          kVersion);

  ExpertUsage usage;
  for (std::string line; std::getline(file >> std::ws, line);) {
    std::istringstream numbers(line);
    std::vector<int64_t>& counts = usage.emplace_back();
    while (!(numbers >> std::ws).eof()) {
      require(numbers >> counts.emplace_back() && counts.back() >= 0,
              "layer {} of the expert profile {} has something other than a count", usage.size() - 1, path.string());
    }
  }
  require(!usage.empty(), "the expert profile {} has no counts", path.string());
  return usage;
}

void write_expert_profile(const std::filesystem::path& path, const ExpertUsage& usage) {
  const std::filesystem::path partial = fmt::format("{}.{}.partial", path.string(), os::thread_id());
  std::ofstream file(partial);
  file << kTitle << kVersion << '\n';
  for (const std::vector<int64_t>& counts : usage) {
    for (size_t expert = 0; expert < counts.size(); ++expert)
      file << counts[expert] << (expert + 1 < counts.size() ? ' ' : '\n');
  }
  file.close();
  std::error_code error;
  if (file) std::filesystem::rename(partial, path, error);
  if (file && !error) return;
  std::filesystem::remove(partial, error);
  fail("cannot write the expert profile {}", path.string());
}

}  // namespace sluice
