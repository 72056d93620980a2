#include "backend/split/backend.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "backend/common/assessing.h"
#include "backend/split/program.h"

namespace sluice::split {
namespace {

// Cards overlap only on different chunks, so a prompt should have several.
constexpr int kMostPromptRows = 1024;

Offload offload_of(const PlanPart& cut, const Offload& whole) {
  Offload own = whole;
  own.as_if_split = whole.shares_arithmetic();
  own.ops.clear();
  own.experts.clear();
  own.profile.clear();
  for (const int op : whole.ops) {
    if (cut.source.contains(op)) own.ops.push_back(cut.own_index(op));
  }
  for (const auto& [op, experts] : whole.experts) {
    if (cut.source.contains(op)) own.experts[cut.own_index(op)] = experts;
  }
  for (const auto& [op, counts] : whole.profile) {
    if (cut.source.contains(op)) own.profile[cut.own_index(op)] = counts;
  }
  return own;
}

// Numbers a part's ops as the whole plan does, and leaves out those that relay.
OnTimeline timeline_of(const PlanPart& cut, const OnTimeline& whole) {
  if (!whole) return {};
  const OpRange own{cut.own_index(cut.source.begin), cut.own_index(cut.source.end)};
  return [=, shift = cut.source.begin - own.begin](Role role, int first_op, std::span<const double> seconds) {
    const int begin = std::max(first_op, own.begin);
    const int end = std::min(first_op + static_cast<int>(seconds.size()), own.end);
    if (begin < end) whole(role, begin + shift, seconds.subspan(begin - first_op, end - begin));
  };
}

// Each card counts the experts of its own layers, and `on_usage` wants those of all.
void join_usage(const Plan& plan, const Offload& whole, std::vector<Part>& parts) {
  if (!whole.on_usage) return;
  const auto all = std::make_shared<ExpertUsage>();
  for (Part& part : parts) {
    part.limits.offload.on_usage = [all, first = all->size(), report = whole.on_usage](const ExpertUsage& own) {
      std::copy_n(own.begin(), std::min(own.size(), all->size() - first), all->begin() + static_cast<int64_t>(first));
      report(*all);
    };
    for (const Op& op : plan[OpRange{part.cut.source.begin, std::min(part.cut.source.end, plan.text().ops.end)}]) {
      if (const auto* experts = std::get_if<Experts>(&op)) all->emplace_back(experts->count());
    }
  }
}

class SplitBackend final : public Backend {
 public:
  explicit SplitBackend(std::vector<std::unique_ptr<Backend>> backends)
      : backends_(std::move(backends)), all_{.offloads = true, .roles_agree = true} {
    all_.preferred_prompt_rows = kMostPromptRows;
    all_.reads_tables_in_host = true;
    for (const auto& backend : backends_) {
      DeviceInfo card = backend->device();
      const auto is_same = [&](const auto& other) { return other->device().name == card.name; };
      const int64_t times = std::ranges::count_if(backends_, is_same);
      for (int64_t* bytes : {&card.total_bytes, &card.free_bytes, &card.driver_bytes, &card.desktop_bytes})
        *bytes /= times;
      add(card);
    }
  }

  const DeviceInfo& device() const override { return all_; }
  std::vector<DeviceInfo> cards() const override { return cards_; }

  Assessment assess(const Plan& plan, const Limits& limits) const override {
    Assessment all;
    all.shares.resize(backends_.size());
    for (const Part& part : parts_of(plan, limits)) {
      const Assessment own = backends_[part.card]->assess(part.cut.plan, part.limits);
      for (int op = part.cut.source.begin; op < part.cut.source.end; ++op)
        all.kernels.push_back(own.kernels.at(part.cut.own_index(op)));
      for (const std::string& refusal : own.refusals) refuse(all, refusal);
      all.shares[part.card] = own.memory;
      all.memory += own.memory;
    }
    return all;
  }

  std::unique_ptr<Program> compile(const Plan& plan, const Limits& limits) override {
    std::vector<Part> parts = parts_of(plan, limits);
    join_usage(plan, limits.offload, parts);
    for (Part& part : parts)
      part.program = part.naming_failure([&] { return backends_[part.card]->compile(part.cut.plan, part.limits); });
    return make_program(std::move(parts), limits);
  }

  // The cards take turns, and each reads about its share of the memory.
  double measure_bandwidth() override {
    double seconds = 0;
    for (size_t card = 0; card < cards_.size(); ++card)
      seconds += static_cast<double>(cards_[card].total_bytes) / backends_[card]->measure_bandwidth();
    return static_cast<double>(all_.total_bytes) / seconds;
  }

 private:
  void add(const DeviceInfo& card) {
    const bool is_first = cards_.empty();
    all_.name += (is_first ? "" : ",") + card.name;
    all_.description += (is_first ? "" : "; ") + card.description;
    all_.identity += (is_first ? "" : "; ") + card.identity;
    all_.total_bytes += card.total_bytes;
    all_.free_bytes += card.free_bytes;
    all_.driver_bytes += card.driver_bytes;
    all_.desktop_bytes += card.desktop_bytes;
    all_.offloads = all_.offloads && card.offloads;
    all_.roles_agree = all_.roles_agree && card.roles_agree;
    all_.reads_tables_in_host = all_.reads_tables_in_host && card.reads_tables_in_host;
    all_.preferred_prompt_rows = std::min(all_.preferred_prompt_rows, card.preferred_prompt_rows);
    cards_.push_back(card);
  }

  // A card without layers has no part.
  std::vector<Part> parts_of(const Plan& plan, const Limits& limits) const {
    const int layers = static_cast<int>(plan.layers.size());
    const std::vector<int> split = limits.split.empty() ? std::vector{layers} : limits.split;
    require(layers > 0 && split.size() <= cards_.size() && std::reduce(split.begin(), split.end()) == layers,
            "a split must share out all {} layers among {} cards", layers, cards_.size());
    const std::vector<int> points = cut_points(plan);
    std::vector<Part> parts;
    int first = 0;
    for (int card = 0; card < std::ssize(split); first += split[card++]) {
      if (split[card] == 0) continue;
      require(first == 0 || std::ranges::binary_search(points, first), "the model cannot be cut before layer {}",
              first);
      const int end = first + split[card];
      Part part{.card = card,
                .name = fmt::format("{} (layers {} to {})", cards_[card].name, first, end - 1),
                .cut = cut_plan(plan, first, end),
                .limits = limits};
      part.limits.split.clear();
      part.limits.offload = offload_of(part.cut, limits.offload);
      part.limits.on_timeline = timeline_of(part.cut, limits.on_timeline);
      parts.push_back(std::move(part));
    }
    return parts;
  }

  std::vector<std::unique_ptr<Backend>> backends_;
  std::vector<DeviceInfo> cards_;
  DeviceInfo all_;
};

}  // namespace

std::unique_ptr<Backend> join(std::vector<std::unique_ptr<Backend>> cards) {
  return std::make_unique<SplitBackend>(std::move(cards));
}

}  // namespace sluice::split
