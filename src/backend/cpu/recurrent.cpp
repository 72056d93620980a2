// The ops that keep a state. Prompts take the recurrent form too, so a token's bits do not depend on where steps end.

#include <algorithm>
#include <cmath>

#include "backend/cpu/ops.h"

namespace sluice::cpu {
namespace {

constexpr int kTaskColumns = 512;

// A run's state, which it reads from one page and leaves in another.
struct States {
  States(const Context& context, const Run& run, int slot) {
    const std::span<const PageId> pages = run.page_tables[context.plan.slots[slot].pool];
    before = run.position == 0 ? nullptr : context.cache.state(slot, pages[0]);
    after = context.cache.state(slot, pages[1]);
  }

  const float* before;  // null: all zeros
  float* after;
};

// Calls body(run, part, thread) for each of every run's parts.
template <class Body>
void for_run_parts(const Context& context, int parts, const Body& body) {
  context.pool.for_each(std::ssize(context.runs) * parts, [&](int64_t task, int thread) {
    body(context.runs[task / parts], static_cast<int>(task % parts), thread);
  });
}

void to_length(float length, const float* in, int size, float* out) {
  float squares = 1e-6F;
  for (int i = 0; i < size; ++i) squares += in[i] * in[i];
  const float factor = length / std::sqrt(squares);
  for (int i = 0; i < size; ++i) out[i] = in[i] * factor;
}

float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace

// One value's rows for an op with a state. The tokens of a run count from 0, and its accepted drafts come before them.
class Recurrences::Inputs {
 public:
  // Puts the step's drafts in the journal.
  Inputs(const Context& context, Value value, Rows journal) : rows_(context[value]), journal_(journal) {
    for (const FlatRun& run : context.runs) {
      const int drafted = run.journal.drafted;
      if (drafted == 0) continue;
      std::copy_n(at(run, run.rows - drafted), int64_t{drafted} * context.plan[value].width,
                  journal_[run.journal.drafted_to]);
    }
  }

  const float* at(const FlatRun& run, int64_t token) const {
    return token >= 0 ? rows_[run.first_row + token]
                      : journal_[run.journal.accepted_from + run.journal.accepted + token];
  }

 private:
  Rows rows_;
  Rows journal_;
};

Recurrences::Recurrences(const Capacity& capacity, Carver& carver) : journals_(capacity.plan.values.size()) {
  int64_t largest_state = 0;
  const auto add_journal = [&](Value value) {
    const int width = capacity.plan[value].width;
    journals_[value.id] = {carver.take<float>(journal_rows(capacity.limits) * width), width};
  };
  for (const Op& op : capacity.plan.ops) {
    if (const auto* convolution = std::get_if<ShortConvolution>(&op)) add_journal(convolution->in);
    if (const auto* delta = std::get_if<GatedDelta>(&op)) {
      add_journal(delta->qkv);
      add_journal(delta->gates);
      largest_state = std::max<int64_t>(largest_state, capacity.plan.slots[delta->slot].width);
    }
    if (const auto* scan = std::get_if<SelectiveScan>(&op)) {
      add_journal(scan->in);
      add_journal(scan->steps);
      largest_state = std::max<int64_t>(largest_state, capacity.plan.slots[scan->slot].width);
    }
  }
  scratch_ = {carver.take<float>(capacity.threads * largest_state), largest_state};
}

void Recurrences::run(const Context& context, const ShortConvolution& op) const {
  const Inputs inputs(context, op.in, journals_[op.in.id]);
  const int width = context.plan[op.in].width;
  const int64_t kept = std::ssize(op.taps) - 1;
  for_run_parts(context, ceil_div(width, kTaskColumns), [&](const FlatRun& run, int part, int /*thread*/) {
    static constexpr std::array<float, kTaskColumns> kZeros{};
    const int first = part * kTaskColumns;
    const int count = std::min(kTaskColumns, width - first);
    const States states(context, *run.run, op.slot);
    const int accepted = run.journal.accepted;
    const auto input = [&](int64_t token) -> const float* {
      if (token >= -accepted) return inputs.at(run, token) + first;
      return states.before == nullptr ? kZeros.data() : states.before + (kept + accepted + token) * width + first;
    };
    for (int64_t token = 0; token < run.rows; ++token) {
      std::array<float, kTaskColumns> sums{};
      if (!op.bias.empty()) std::copy_n(&op.bias[first], count, sums.begin());
      for (int64_t tap = 0; tap <= kept; ++tap) {
        const float* in = input(token - kept + tap);
        const float* weights = &op.taps[tap][first];
        for (int i = 0; i < count; ++i) sums[i] += weights[i] * in[i];
      }
      context.kernels.activate(op.activation, sums.data(), round_up(count, kPanelRows));
      std::copy_n(sums.begin(), count, context[op.out][run.first_row + token] + first);
    }
    for (int64_t row = 0; row < kept; ++row)
      std::copy_n(input(run.rows - run.journal.drafted - kept + row), count, states.after + row * width + first);
  });
}

// Takes one head's state through a run's accepted drafts and its tokens, by calling step(token, state, row of the
// result).
void Recurrences::follow_head(const Context& context, const FlatRun& run, int slot, int head, int thread,
                              const auto& step) const {
  const int64_t size = context.plan.slots[slot].width;
  const States states(context, *run.run, slot);
  float* state = states.after + head * size;
  if (states.before == nullptr) {
    std::fill_n(state, size, 0.0F);
  } else if (states.before != states.after) {
    std::copy_n(states.before + head * size, size, state);
  }
  for (int64_t token = -run.journal.accepted; token < run.rows; ++token) {
    if (token == run.rows - run.journal.drafted) {  // drafts go on in a copy
      std::copy_n(state, size, scratch_[thread]);
      state = scratch_[thread];
    }
    // The first token overwrites what accepted drafts give.
    step(token, state, run.first_row + std::max<int64_t>(token, 0));
  }
}

void Recurrences::run(const Context& context, const GatedDelta& op) const {
  const Inputs all_qkv(context, op.qkv, journals_[op.qkv.id]);
  const Inputs all_gates(context, op.gates, journals_[op.gates.id]);
  const DeltaHeads& heads = op.heads;
  const int64_t key_size = heads.key_size;
  const int64_t value_size = heads.value_size;
  for_run_parts(context, heads.values, [&](const FlatRun& run, int head, int thread) {
    std::array<float, kMaxHeadSize> query;
    std::array<float, kMaxHeadSize> key;
    follow_head(context, run, op.slot, head, thread, [&](int64_t token, float* state, int64_t row) {
      const float* qkv = all_qkv.at(run, token);
      const float* gates = all_gates.at(run, token);
      to_length(1 / std::sqrt(static_cast<float>(key_size)), qkv + heads.key_head(head) * key_size, heads.key_size,
                query.data());
      to_length(1, qkv + (heads.keys + heads.key_head(head)) * key_size, heads.key_size, key.data());
      const RecurrentStep step{.query = query.data(),
                               .key = key.data(),
                               .value = qkv + 2 * key_size * heads.keys + head * value_size,
                               .key_size = heads.key_size,
                               .value_size = heads.value_size,
                               .decay = std::exp(op.decay_rates[head] * softplus(gates[head])),
                               .strength = 1 / (1 + std::exp(-gates[heads.values + head]))};
      context.kernels.delta_rule(step, state, context[op.out][row] + head * value_size);
    });
  });
}

void Recurrences::run(const Context& context, const SelectiveScan& op) const {
  const Inputs inputs(context, op.in, journals_[op.in.id]);
  const Inputs steps(context, op.steps, journals_[op.steps.id]);
  const ScanHeads& heads = op.heads;
  const int64_t size = heads.size;
  const int64_t state_size = heads.state_size;
  for_run_parts(context, heads.heads, [&](const FlatRun& run, int head, int thread) {
    const int group = head / (heads.heads / heads.groups);
    follow_head(context, run, op.slot, head, thread, [&](int64_t token, float* state, int64_t row) {
      const float* x = inputs.at(run, token) + head * size;
      const float* b = inputs.at(run, token) + heads.heads * size + group * state_size;
      const float dt = softplus(steps.at(run, token)[head]);
      const RecurrentStep step{.query = b + heads.groups * state_size,
                               .key = b,
                               .value = x,
                               .key_size = heads.state_size,
                               .value_size = heads.size,
                               .decay = std::exp(op.decay_rates[head] * dt),
                               .strength = dt};
      float* out = context[op.out][row] + head * size;
      context.kernels.scan(step, state, out);
      for (int64_t i = 0; i < size; ++i) out[i] += op.skips[head] * x[i];
    });
  });
}

}  // namespace sluice::cpu
