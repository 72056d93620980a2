#include "plan/cutting.h"

#include <algorithm>
#include <variant>

#include "plan/properties.h"

namespace sluice {
namespace {

// Calls on_slot and on_port with each member of the op that names one. They may change it.
void visit_storage(auto& any_op, const auto& on_slot, const auto& on_port) {
  std::visit(
      [&](auto& op) {
        if constexpr (requires { op.slot; }) on_slot(op.slot);
        if constexpr (requires { op.keys.slot; }) on_slot(op.keys.slot);
        if constexpr (requires { op.values.slot; }) on_slot(op.values.slot);
        if constexpr (requires { op.indexer.slot; }) on_slot(op.indexer.slot);
        if constexpr (requires { op.port; }) on_port(op.port);
      },
      any_op);
}

// From the first op that uses something to the last. A cut at any of those but the first would part them.
struct Span {
  int first = -1;
  int last = -1;

  void add(int op) {
    if (first < 0) first = op;
    last = op;
  }
  bool crosses(int cut) const { return first < cut && cut <= last; }
};

std::vector<Span> spans_of_values(const Plan& plan) {
  std::vector<Span> spans(plan.values.size());
  for (int index = 0; index < std::ssize(plan.ops); ++index) {
    const OpProperties op = properties(plan.ops[index]);
    for (const Value read : op.reads) spans[read.id].add(index);
    if (op.result.value) spans[op.result.value->id].add(index);
  }
  return spans;
}

// The first op of the part that begins with this layer.
int first_op(const Plan& plan, int layer) {
  if (layer == 0) return 0;
  return layer < std::ssize(plan.layers) ? plan.layers[layer].begin : static_cast<int>(plan.ops.size());
}

// Gives the items that a part uses new numbers, in the order of their first use.
template <class Item>
auto renumbering(const std::vector<Item>& all, std::vector<Item>& used, std::vector<int>& numbers) {
  numbers.assign(all.size(), -1);
  return [&](int& index) {
    if (numbers[index] < 0) {
      numbers[index] = static_cast<int>(used.size());
      used.push_back(all[index]);
    }
    index = numbers[index];
  };
}

}  // namespace

std::vector<int> cut_points(const Plan& plan) {
  std::vector<Span> slots(plan.slots.size());
  std::vector<Span> ports(plan.ports.size());
  for (int index = 0; index < std::ssize(plan.ops); ++index) {
    visit_storage(
        plan.ops[index], [&](int slot) { slots[slot].add(index); }, [&](int port) { ports[port].add(index); });
  }
  std::vector<Span> whole = slots;
  whole.insert(whole.end(), ports.begin(), ports.end());
  const std::vector<Span> values = spans_of_values(plan);
  for (size_t id = 0; id < values.size(); ++id) {
    if (plan.values[id].rows != ValueInfo::Rows::Tokens) whole.push_back(values[id]);
  }

  std::vector<int> points;
  for (int layer = 1; layer < std::ssize(plan.layers); ++layer) {
    const auto crosses = [&](const Span& span) { return span.crosses(first_op(plan, layer)); };
    if (std::ranges::none_of(whole, crosses)) points.push_back(layer);
  }
  return points;
}

// Values and buffers keep their numbers. Those of other parts are never live, and so take no room of their own.
PlanPart cut_plan(const Plan& plan, int first_layer, int end_layer) {
  PlanPart part{.plan = plan, .source = {first_op(plan, first_layer), first_op(plan, end_layer)}};
  Plan& own = part.plan;
  own.ops.clear();
  own.layers.clear();
  own.ports.clear();
  own.slots.clear();

  const std::vector<Span> spans = spans_of_values(plan);
  const auto relay_at = [&]<class Relay>(int cut, std::vector<int>& ports, Relay make_op) {
    for (int id = 0; id < std::ssize(spans); ++id) {
      if (!spans[id].crosses(cut)) continue;
      ports.push_back(static_cast<int>(own.ports.size()));
      own.ports.push_back({.width = plan.values[id].width, .relays = true});
      own.ops.emplace_back(make_op(Value{id}, ports.back()));
    }
  };
  relay_at(part.source.begin, part.inlets, [](Value value, int port) { return Feed{.port = port, .out = value}; });
  std::vector<int> slot_numbers;
  std::vector<int> port_numbers;
  const auto renumber_slot = renumbering(plan.slots, own.slots, slot_numbers);
  const auto renumber_port = renumbering(plan.ports, own.ports, port_numbers);
  for (const Op& op : plan[part.source]) visit_storage(own.ops.emplace_back(op), renumber_slot, renumber_port);
  relay_at(part.source.end, part.outlets, [](Value value, int port) { return Emit{.in = value, .port = port}; });

  const auto moved = [&](OpRange ops) { return OpRange{part.own_index(ops.begin), part.own_index(ops.end)}; };
  for (int layer = first_layer; layer < end_layer; ++layer) own.layers.push_back(moved(plan.layers[layer]));
  if (end_layer < std::ssize(plan.layers)) {
    own.passes = {{.ops = {0, static_cast<int>(own.ops.size())}}};
    own.image.most_rows = 0;  // the last part encodes
    return part;
  }
  for (Pass& pass : own.passes) pass.ops = moved(pass.ops);
  own.passes.front().ops.begin = 0;
  return part;
}

int card_of(const Plan& plan, std::span<const int> split, int op) {
  int end_layer = 0;
  for (int card = 0; card < std::ssize(split); ++card) {
    end_layer += split[card];
    if (op < first_op(plan, end_layer)) return card;
  }
  return 0;
}

}  // namespace sluice
