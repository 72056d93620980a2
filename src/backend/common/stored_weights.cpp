#include "backend/common/stored_weights.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/log.h"
#include "base/machine.h"

namespace sluice {

void StoredPart::add_source(std::span<const Weight> experts, int first_row, int pitch, float f16_scale) {
  Source& source = sources.emplace_back(Source{.first_row = first_row, .pitch = pitch});
  for (const Weight& weight : experts) {
    source.experts.push_back({weight.data, weight.format, static_cast<int>(weight.rows),
                              static_cast<int>(weight.columns), kRunRows, f16_scale, weight.scale});
  }
}

bool StoredPart::has_padding() const {
  int64_t filled = 0;
  for (const Source& source : sources) filled += source.experts.front().rows;
  return filled < rows;
}

void StoredPart::gather(int expert, int64_t first, int64_t count, std::byte* to) const {
  if (has_padding()) std::memset(to, 0, count * row_bytes);
  for (const Source& source : sources) {
    const StoredMatrix& matrix = source.experts[expert];
    const bool alternates = source.pitch != kRunRows;
    const auto own_row = [&](int64_t row) {
      return std::clamp<int64_t>(alternates ? row / source.pitch * kRunRows : row - source.first_row, 0, matrix.rows);
    };
    const int64_t end = own_row(first + count);
    for (int64_t row = own_row(first), run = 0; row < end; row += run) {
      run = alternates ? std::min<int64_t>(kRunRows, end - row) : end - row;
      std::memcpy(to + (source.first_row + place_of_row(row, source.pitch) - first) * row_bytes,
                  matrix.data + row * row_bytes, run * row_bytes);
    }
  }
}

StoredMatrix StoredPart::matrix(int source, int expert, int home) const {
  StoredMatrix matrix = sources[source].experts[expert];
  if (copy == nullptr) return matrix;
  matrix.data = copy + home * expert_bytes() + sources[source].first_row * row_bytes;
  matrix.pitch = sources[source].pitch;
  return matrix;
}

std::vector<int32_t> ExpertHomes::indices_in(const std::vector<int>& list) const {
  std::vector<int32_t> indices(demand.size(), -1);
  for (size_t index = 0; index < list.size(); ++index) indices[list[index]] = static_cast<int32_t>(index);
  return indices;
}

ExpertHomes homes_of_experts(const Offload& offload, int op, int experts, int used) {
  // The cache leaves out the least used of this many experts for each that it lacks. More would gain a point or two of
  // hits, and a model that nearly fits would take all its size in RAM again.
  constexpr size_t kCandidatesPerMissing = 4;
  // A profile counts as this many tokens, so that it soon gives way to what a conversation needs.
  constexpr double kProfileTokens = 128;

  ExpertHomes homes{.in_host = offload.experts.at(op), .demand = std::vector<float>(experts)};
  const std::vector<int32_t> missing = homes.indices_in(homes.in_host);
  for (int expert = 0; expert < experts; ++expert) {
    if (missing[expert] < 0) homes.on_device.push_back(expert);
  }
  if (!offload.adapts) return homes;
  std::vector<int> guests(homes.on_device.rbegin(), homes.on_device.rend());
  if (const auto profile = offload.profile.find(op); profile != offload.profile.end()) {
    const double total = std::accumulate(profile->second.begin(), profile->second.end(), 0.0);
    for (int expert = 0; expert < experts && total > 0; ++expert)
      homes.demand[expert] =
          static_cast<float>(static_cast<double>(profile->second[expert]) / total * used * kProfileTokens);
    std::stable_sort(guests.begin(), guests.end(), [&](int a, int b) { return homes.demand[a] < homes.demand[b]; });
  }
  guests.resize(std::min(guests.size(), (kCandidatesPerMissing - 1) * homes.in_host.size()));
  homes.in_host.insert(homes.in_host.end(), guests.begin(), guests.end());
  std::sort(homes.in_host.begin(), homes.in_host.end());
  return homes;
}

bool has_room_for_copy(int64_t bytes) {
  // A copy cannot be paged out, so some memory is left to everything else.
  const HostMemory memory = usable_memory();
  if (bytes <= memory.free_bytes - memory.free_bytes / 10) return true;
  log::warn(
      "the weights that the GPU has no room for take {} MiB, and {} MiB of RAM are free: they are read from the "
      "model's file through the page cache, which is slow",
      bytes >> 20, memory.free_bytes >> 20);
  return false;
}

}  // namespace sluice
