#include "engine/placement.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "engine/expert_profile.h"
#include "plan/properties.h"

namespace sluice {
namespace {

using Use = OpProperties::Matrices::Use;

bool is_multiplied(const Plan& plan, const Weight& table) {
  return std::ranges::any_of(plan.ops, [&](const Op& op) {
    const auto* linear = std::get_if<Linear>(&op);
    return linear != nullptr && linear->parts.front().weight.data == table.data;
  });
}

std::vector<size_t> experts_by_layer(const Plan& plan) {
  std::vector<size_t> counts;
  for (const Op& op : plan[plan.text().ops]) {
    if (const auto* experts = std::get_if<Experts>(&op)) counts.push_back(experts->count());
  }
  return counts;
}

}  // namespace

OffloadOrder::OffloadOrder(const Plan& plan, Placement placement)
    : placement_(std::move(placement)), layers_(static_cast<int>(plan.layers.size())) {
  const ExpertUsage& profile = placement_.profile;
  require(profile.empty() || std::ranges::equal(profile, experts_by_layer(plan), {}, std::ranges::size),
          "the expert profile is of another model: its layers or their numbers of experts differ");
  enum Rank { kTable, kEncoder, kExpert, kLayer, kHead };
  // Experts that are used alike leave all layers evenly.
  std::vector<std::pair<std::tuple<Rank, int64_t, int>, Piece>> ranked;
  size_t expert_layer = 0;
  // A drafting head's own weights stay on the device, and those that it shares lie where the text pass has them.
  for (int index = 0; index < plan.text().ops.end; ++index) {
    const Op& op = plan.ops[index];
    const OpProperties::Matrices matrices = properties(op).matrices;
    // A product by head is small, and its kernel reads only the device's memory.
    if (matrices.use == Use::None || std::holds_alternative<HeadLinear>(op)) continue;
    const int layer = plan.layer_of(index);
    if (const auto* experts = std::get_if<Experts>(&op)) {
      for (int expert = 0; expert < experts->count(); ++expert, ++experts_) {
        ranked.push_back(
            {{kExpert, profile.empty() ? 0 : profile[expert_layer][expert], -expert}, {index, layer, expert}});
      }
      expert_layers_[index] = expert_layer++;
    } else {
      const bool is_table = matrices.use == Use::LookedUp && !is_multiplied(plan, *matrices.weights.front());
      ranked.push_back({{is_table ? kTable : layer >= 0 ? kLayer : kHead, 0, 0}, {index, layer, -1, is_table}});
    }
  }
  for (int index = plan.text().ops.end; index < std::ssize(plan.ops); ++index) {
    if (plan.patches_of(index) > 0 && properties(plan.ops[index]).matrices.use == Use::Multiplied)
      ranked.push_back({{kEncoder, 0, 0}, {.op = index, .layer = -1, .is_spare = true, .encodes = true}});
  }
  std::ranges::stable_sort(ranked, {}, [](const auto& each) { return each.first; });
  for (const auto& each : ranked) pieces_.push_back(each.second);
}

Offload OffloadOrder::first(int count) const { return offload_of({pieces_.begin(), pieces_.begin() + count}); }

Offload OffloadOrder::as_asked(bool with_tables) const {
  const int host_layers = layers_ - placement_.gpu_layers.value_or(layers_);
  int64_t experts_to_go = std::llround(experts_ * (1 - placement_.resident_percent.value_or(100) / 100));
  std::vector<Piece> chosen;
  for (const Piece& piece : pieces_) {
    const bool by_layer = piece.layer >= 0 ? piece.layer < host_layers : placement_.gpu_layers == 0;
    const bool as_expert =
        piece.expert >= 0 && (experts_to_go-- > 0 || piece.layer < placement_.host_expert_layers.value_or(0) ||
                              placement_.named_expert_layers.contains(piece.layer));
    if (by_layer || as_expert || (with_tables && piece.is_spare) || (piece.encodes && placement_.encoder_in_host))
      chosen.push_back(piece);
  }
  return offload_of(chosen);
}

Offload OffloadOrder::offload_of(const std::vector<Piece>& pieces) const {
  Offload offload{.worker = placement_.worker,
                  .adapts = placement_.adapts.value_or(true),
                  .as_if_split = placement_.concerns_experts()};
  for (const Piece& piece : pieces) {
    if (piece.expert < 0) {
      offload.ops.push_back(piece.op);
    } else {
      offload.experts[piece.op].push_back(piece.expert);
    }
  }
  std::ranges::sort(offload.ops);
  for (auto& [op, experts] : offload.experts) {
    std::ranges::sort(experts);
    if (!placement_.profile.empty()) offload.profile[op] = placement_.profile[expert_layers_.at(op)];
  }
  if (placement_.profile_to_write.empty()) return offload;
  // A profile that cannot be written is no reason to stop serving.
  offload.on_usage = [path = placement_.profile_to_write](const ExpertUsage& usage) {
    try {
      write_expert_profile(path, usage);
    } catch (const Error& failure) {
      log::warn("{}", failure.what());
    }
  };
  return offload;
}

std::string describe_offload(const Plan& plan, const Offload& offload) {
  size_t missing = 0;
  size_t all = 0;
  for (const auto& [op, experts] : offload.experts) missing += experts.size();
  for (const size_t count : experts_by_layer(plan)) all += count;
  const auto tables =
      std::ranges::count_if(offload.ops, [&](int op) { return std::holds_alternative<Embed>(plan.ops[op]); });
  const auto encoding = std::ranges::count_if(offload.ops, [&](int op) { return plan.patches_of(op) > 0; });
  const auto products = std::ssize(offload.ops) - tables - encoding;

  std::string text;
  const auto add = [&](const std::string& part) { text += (text.empty() ? "" : ", ") + part; };
  if (tables > 0) add("embeddings");
  if (encoding > 0) add(fmt::format("{} of the image encoder's products", encoding));
  if (missing > 0) add(fmt::format("{} of {} experts", missing, all));
  if (products > 0) add(fmt::format("{} dense product{}", products, products == 1 ? "" : "s"));
  return text;
}

}  // namespace sluice
