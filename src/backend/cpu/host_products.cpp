#include "backend/cpu/host_products.h"

#include <algorithm>
#include <vector>

#include "backend/cpu/stored/kernels.h"
#include "base/arithmetic.h"
#include "base/thread_pool.h"

namespace sluice::cpu {
namespace {

using int8::kSpanColumns;
using int8::kStripSpans;
using int8::strips_in;

// Enough for a thread to reach the speed of memory, and few enough that the threads finish together.
constexpr int64_t kTaskBytes = 48 << 10;

using Inputs = std::array<const Strip*, kTokensAtOnce>;
using Outputs = std::array<float*, kTokensAtOnce>;

int rows_per_task(const StoredMatrix& matrix) {
  return static_cast<int>(round_up(ceil_div(kTaskBytes, stored_bytes(matrix.format, matrix.columns)), kRunRows));
}

class CpuProducts final : public HostProducts {
 public:
  CpuProducts(const StoredKernels& kernels, int threads) : kernels_(kernels), pool_(threads) {}

  void run_experts(const float* in, int tokens, const Gating& gating, std::span<const Visit> visits) override {
    if (visits.empty()) return;
    const Expert& like = *visits.front().expert;
    round_inputs(in, tokens, like.up.columns);
    groups_.clear();
    for (size_t index = 0; index < visits.size(); ++index) {
      if (index == 0 || visits[index].expert != visits[index - 1].expert) groups_.push_back(index);
    }
    const int64_t groups = std::ssize(groups_);
    groups_.push_back(visits.size());
    const size_t strips = strips_in(like.down.columns);
    hidden_.resize(std::max(hidden_.size(), visits.size() * strips));

    // Calls body(expert, first visit, visits) for a few of the group's visits at a time.
    const auto over_group = [&](int64_t group, const auto& body) {
      for (size_t first = groups_[group]; first < groups_[group + 1]; first += kTokensAtOnce)
        body(*visits[first].expert, first,
             static_cast<int>(std::min<size_t>(kTokensAtOnce, groups_[group + 1] - first)));
    };
    const int spans = ceil_div(like.up.rows, kSpanColumns);
    pool_.for_each(groups * spans, [&](int64_t task, int /*thread*/) {
      over_group(task / spans, [&](const Expert& expert, size_t first, int count) {
        hidden_span(expert, gating, visits.subspan(first, count), static_cast<int>(task % spans),
                    &hidden_[first * strips]);
      });
    });

    const int pieces = ceil_div(like.down.rows, rows_per_task(like.down));
    const int rows = round_up(ceil_div(like.down.rows, pieces), kRunRows);
    pool_.for_each(groups * pieces, [&](int64_t task, int /*thread*/) {
      const int row = static_cast<int>(task % pieces) * rows;
      if (row >= like.down.rows) return;
      over_group(task / pieces, [&](const Expert& expert, size_t first, int count) {
        Inputs inputs{};
        Outputs outputs{};
        for (int i = 0; i < count; ++i) {
          inputs[i] = &hidden_[(first + i) * strips];
          outputs[i] = visits[first + i].out + row;
        }
        multiply_rows(expert.down, row, std::min(rows, like.down.rows - row), count, inputs, outputs);
      });
    });
  }

  void multiply(const float* in, int tokens, std::span<const Rows> products) override {
    if (products.empty()) return;
    round_inputs(in, tokens, products.front().matrix.columns);
    // Tasks are numbered through all the products, and are long while there is much left for the other threads.
    const int step = rows_per_task(products.front().matrix);
    const auto tasks_of = [&](const Rows& rows) {
      return ceil_div(std::max(rows.matrix.rows - rows.first_row, 0), step);
    };
    int64_t tasks = 0;
    for (const Rows& rows : products) tasks += tasks_of(rows);
    pool_.for_ranges(tasks, 1, [&](int64_t begin, int64_t end, int /*thread*/) {
      for (const Rows& rows : products) {
        const int64_t first = rows.first_row + std::max<int64_t>(begin, 0) * step;
        const int64_t last = std::min<int64_t>(rows.first_row + end * step, rows.matrix.rows);
        for (int64_t row = first; row < last; row += kRunRows) dense_run(rows, static_cast<int>(row), tokens);
        begin -= tasks_of(rows);
        end -= tasks_of(rows);
      }
    });
  }

 private:
  void round_inputs(const float* in, int tokens, int width) {
    input_strips_ = strips_in(width);
    inputs_.resize(std::max(inputs_.size(), tokens * input_strips_));
    pool_.for_each(tokens, [&](int64_t token, int /*thread*/) {
      for (int span = 0; span < strips_in(width) * kStripSpans; ++span) {
        const int first = std::min(span * kSpanColumns, width);
        kernels_.round(in + token * width + first, std::min(kSpanColumns, width - first),
                       &inputs_[token * input_strips_], span);
      }
    });
  }

  // `first` starts a run.
  void multiply_rows(const StoredMatrix& matrix, int first, int count, int tokens, const Inputs& in,
                     const Outputs& out) const {
    StoredProduct product{
        nullptr, stored_bytes(matrix.format, matrix.columns), 0, matrix.columns, matrix.f16_scale, tokens, in};
    for (int done = 0; done < count; done += product.rows) {
      product.data = matrix.data + place_of_row(first + done, matrix.pitch) * product.row_bytes;
      product.rows = matrix.pitch == kRunRows ? count : std::min(kRunRows, count - done);
      for (int token = 0; token < tokens; ++token) product.out[token] = out[token] + done;
      kernels_.multiply(matrix.format, product);
    }
    for (int token = 0; token < tokens; ++token)
      kernels_.finish(out[token], count, matrix.scale, matrix.bias != nullptr ? matrix.bias + first : nullptr);
  }

  // One span of the hidden rows of some visits, which follow one another from `hidden`.
  void hidden_span(const Expert& expert, const Gating& gating, std::span<const Visit> visits, int span,
                   Strip* hidden) const {
    const int tokens = static_cast<int>(visits.size());
    const int first = span * kSpanColumns;
    const int count = std::min(kSpanColumns, expert.up.rows - first);
    std::array<std::array<float, kSpanColumns>, kTokensAtOnce> gates;
    std::array<std::array<float, kSpanColumns>, kTokensAtOnce> ups;
    Inputs in{};
    for (int i = 0; i < tokens; ++i) in[i] = &inputs_[visits[i].token * input_strips_];
    const auto at = [](auto& rows, int row) {
      return Outputs{&rows[0][row], &rows[1][row], &rows[2][row], &rows[3][row]};
    };
    // Where the two matrices' runs alternate, so does this, and memory is read from start to end.
    const int step = expert.up.pitch == kRunRows ? count : kRunRows;
    const bool has_gate = expert.gate.rows > 0;
    for (int row = 0; row < count; row += step) {
      if (has_gate) multiply_rows(expert.gate, first + row, std::min(step, count - row), tokens, in, at(gates, row));
      multiply_rows(expert.up, first + row, std::min(step, count - row), tokens, in, at(ups, row));
    }
    const int strips = strips_in(expert.up.rows);
    for (int i = 0; i < tokens; ++i, hidden += strips) {
      kernels_.gate(gating, has_gate ? gates[i].data() : nullptr, ups[i].data(), count);
      kernels_.round(ups[i].data(), count, hidden, span);
      if (first + count < expert.up.rows) continue;
      for (int rest = span + 1; rest < strips * kStripSpans; ++rest) kernels_.round(ups[i].data(), 0, hidden, rest);
    }
  }

  void dense_run(const Rows& rows, int row, int tokens) const {
    for (int first = 0; first < tokens; first += kTokensAtOnce) {
      const int count = std::min(kTokensAtOnce, tokens - first);
      Inputs in{};
      Outputs out{};
      for (int i = 0; i < count; ++i) {
        in[i] = &inputs_[(first + i) * input_strips_];
        out[i] = rows.out + (first + i) * rows.stride + place_of_row(row, rows.pitch);
      }
      multiply_rows(rows.matrix, row, std::min(kRunRows, rows.matrix.rows - row), count, in, out);
    }
  }

  const StoredKernels& kernels_;
  ThreadPool pool_;
  std::vector<Strip> inputs_;  // a row a token
  size_t input_strips_ = 0;
  std::vector<Strip> hidden_;   // a row a visit
  std::vector<size_t> groups_;  // where each expert's visits begin, and the last one's end
};

}  // namespace

std::unique_ptr<HostProducts> make_host_products(const StoredKernels& kernels, int threads) {
  return std::make_unique<CpuProducts>(kernels, threads);
}

}  // namespace sluice::cpu
