#include "backend/cpu/weights.h"

#include <algorithm>
#include <functional>
#include <set>
#include <utility>

#include "backend/cpu/layout.h"
#include "plan/properties.h"

namespace sluice::cpu {
namespace {

// How much of a file is resident beside its repacked copy.
constexpr int64_t kSliceBytes = 4 << 20;

int64_t panel_bytes(const Weight& weight) {
  return visit_tile(weight.format, [&]<class Tile>(std::type_identity<Tile>) {
    return weight.columns / Tile::kColumns * int64_t{sizeof(Tile)};
  });
}

template <class Tile>
void pack_panel(const Weight& weight, int64_t first_row, std::byte* panel) {
  using Block = typename Tile::Block;
  static_assert(sizeof(Tile) <= kPanelRows * sizeof(Block) * 11 / 10);
  const int rows = static_cast<int>(std::min<int64_t>(kPanelRows, weight.rows - first_row));
  const int64_t row_bytes = weight.row_bytes();
  const std::byte* stored = weight.row(first_row);
  auto* tiles = reinterpret_cast<Tile*>(panel);
  for (int64_t index = 0, count = weight.columns / Tile::kColumns; index < count; ++index, stored += sizeof(Block)) {
    for (int row = 0; row < rows; ++row) {
      Block block;
      std::memcpy(&block, stored + row * row_bytes, sizeof block);
      tiles[index].set(row, block);
    }
  }
}

void release(const Plan& plan, std::span<const std::byte> bytes) {
  for (const MappedFile* file : plan.files) {
    const std::span<const std::byte> all = file->bytes();
    if (!std::less{}(bytes.data(), all.data()) && std::less{}(bytes.data(), all.data() + all.size()))
      file->release(bytes);
  }
}

void repack(const Weight& weight, std::byte* panels, const Plan& plan, ThreadPool& pool) {
  const auto pack = visit_tile(weight.format, []<class Tile>(std::type_identity<Tile>) { return &pack_panel<Tile>; });
  const int64_t count = ceil_div(weight.rows, kPanelRows);
  const int64_t bytes = panel_bytes(weight);
  const int64_t slice = round_up(ceil_div(kSliceBytes, bytes), pool.size());
  for (int64_t first = 0; first < count; first += slice) {
    const int64_t length = std::min(slice, count - first);
    pool.for_ranges(length, ceil_div(length, pool.size()), [&](int64_t begin, int64_t end, int /*thread*/) {
      for (int64_t panel = first + begin; panel < first + end; ++panel) {
        pack(weight, panel * kPanelRows, panels + panel * bytes);
      }
    });
    const int64_t rows = std::min(length * kPanelRows, weight.rows - first * kPanelRows);
    release(plan, std::span(weight.row(first * kPanelRows), rows * weight.row_bytes()));
  }
}

}  // namespace

Weights::Placement Weights::place(const Plan& plan) {
  Placement placement;
  Carver carver;
  const auto add = [&](const Weight& weight) {
    if (!placement.offsets.emplace(key(weight), carver.used()).second) return;
    placement.weights.push_back(&weight);
    carver.take<std::byte>(ceil_div(weight.rows, kPanelRows) * panel_bytes(weight));
  };
  for (const Op& op : plan.ops) {
    const OpProperties::Matrices matrices = properties(op).matrices;
    if (matrices.use == OpProperties::Matrices::Use::LookedUp) continue;
    for (const Weight* weight : matrices.weights) add(*weight);
  }
  placement.bytes = carver.used();
  return placement;
}

int64_t Weights::bytes(const Plan& plan) {
  const Placement placement = place(plan);
  int64_t total = placement.bytes;
  for (const auto& bytes : plan.rearranged) total += std::ssize(*bytes);
  std::set<const std::byte*> tables;  // which are read where they are
  for (const Op& op : plan.ops) {
    const auto* embed = std::get_if<Embed>(&op);
    if (embed == nullptr || placement.offsets.contains(key(embed->table))) continue;
    if (tables.insert(embed->table.data).second) total += embed->table.bytes();
  }
  return total;
}

Weights::Weights(const Plan& plan, ThreadPool& pool)
    : placement_(place(plan)), region_(placement_.bytes, Region::Pages::Huge) {
  for (const Weight* weight : placement_.weights) {
    repack(*weight, region_.data() + placement_.offsets.at(key(*weight)), plan, pool);
  }
  // The header too, which is mostly a vocabulary that the tokenizer has copied.
  for (const MappedFile* file : plan.files) file->release(file->bytes());
  find_successors(plan);
}

void Weights::find_successors(const Plan& plan) {
  const auto stretch = [&](const Weight& weight) {
    return std::span((*this)[weight].data, ceil_div(weight.rows, kPanelRows) * panel_bytes(weight));
  };
  after_.resize(plan.values.size());
  Upcoming next;
  for (size_t index = plan.ops.size(); index-- > 0;) {
    const Op& op = plan.ops[index];
    if (const auto* linear = std::get_if<Linear>(&op)) {
      std::span<const std::byte> joined = stretch(linear->parts.front().weight);
      for (const Projection& part : linear->parts) {
        const std::span<const std::byte> more = stretch(part.weight);
        if (more.data() == joined.data() + joined.size()) joined = {joined.data(), joined.size() + more.size()};
      }
      after_[linear->out.id] = std::exchange(next, {joined});
    } else if (const auto* gated = std::get_if<GatedLinear>(&op)) {
      after_[gated->out.id] = std::exchange(next, {stretch(gated->gate), stretch(gated->up)});
    } else if (std::holds_alternative<Experts>(op)) {
      next = {};
    }
  }
}

Panels Weights::operator[](const Weight& weight) const {
  const auto found = placement_.offsets.find(key(weight));
  if (found == placement_.offsets.end()) return {};
  return {region_.data() + found->second, panel_bytes(weight)};
}

}  // namespace sluice::cpu
