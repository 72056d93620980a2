#pragma once

// What the kernels that keep a state share.

#include "backend/cuda/device/ptx.cuh"
#include "backend/cuda/ops/recurrent.h"

namespace sluice::cuda {

// One sequence's new tokens with its states. Generated tokens are each listed as a sequence, so the first of a run
// takes them all, and the others have none.
struct StatefulRun {
  NewTokens tokens;
  Journal journal;
  const float* before = nullptr;  // null: all zeros
  float* after = nullptr;

  SLUICE_DEVICE StatefulRun(const StatePages& states, int index)
      : tokens(states.sequences[index]), journal(states.journals[index]) {
    tokens.count = states.run_rows[index];
    if (tokens.count == 0) return;
    const PageId* pages = states.sequences.table(index);
    if (tokens.past > 0) before = states.data + pages[0] * states.floats_per_page;
    after = states.data + pages[1] * states.floats_per_page;
  }

  // The tokens that the written state takes in.
  SLUICE_DEVICE int certain() const { return tokens.count - journal.drafted; }

  // Keeps the drafts' rows of two inputs, side by side. By all the blocks of a run, which differ in x and y.
  SLUICE_DEVICE void journal_drafts(float* rows, const float* first, int first_width, const float* second,
                                    int second_width) const {
    const int width = first_width + second_width;
    const int threads = gridDim.x * gridDim.y * blockDim.x;
    const int own = (blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
    float* to = rows + int64_t{journal.drafted_to} * width;
    for (int at = own; at < journal.drafted * width; at += threads) {
      const int64_t row = tokens.first_row + certain() + at / width;
      const int column = at % width;
      to[at] =
          column < first_width ? first[row * first_width + column] : second[row * second_width + column - first_width];
    }
  }
};

// One column of a run's inputs. Its tokens count from 0. Before those come its accepted drafts, and then the state.
class ConvolvedColumn {
 public:
  SLUICE_DEVICE ConvolvedColumn(const ConvolutionArgs& args, const StatefulRun& run, int column)
      : run_(run),
        width_(args.width),
        kept_(args.tap_count - 1),
        in_(args.in + run.tokens.first_row * width_ + column),
        journal_(args.journal + column),
        column_(column) {}

  // Null where the input is 0, or is past the run's end.
  SLUICE_DEVICE const float* find(int token) const {
    const int unabsorbed = run_.journal.accepted + token;
    if (token >= 0) return token < run_.tokens.count ? in_ + token * width_ : nullptr;
    if (unabsorbed >= 0) return journal_ + (run_.journal.accepted_from + unabsorbed) * width_;
    return run_.before != nullptr ? run_.before + (kept_ + unabsorbed) * width_ + column_ : nullptr;
  }

  // The first token that the new state or the journal keeps.
  SLUICE_DEVICE int first_kept() const { return run_.certain() - kept_; }

  // Two stretches may both keep an input, which writes the same number twice.
  SLUICE_DEVICE void keep(int token, float x) const {
    if (token < first_kept() || token >= run_.tokens.count) return;
    const int draft = token - run_.certain();
    *(draft < 0 ? run_.after + (kept_ + draft) * width_ + column_
                : journal_ + (run_.journal.drafted_to + draft) * width_) = x;
  }

 private:
  const StatefulRun& run_;
  int64_t width_;
  int kept_;
  const float* in_;
  float* journal_;
  int column_;
};

SLUICE_DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

// One token's inputs to one head of the delta rule.
class DeltaToken {
 public:
  static constexpr int kOwnElements = kMaxDeltaKeySize / 32;

  SLUICE_DEVICE DeltaToken(const DeltaArgs& args, int64_t row, int head)
      : args_(args),
        qkv_(args.qkv + row * args.qkv_width()),
        gates_(args.gates + row * 2 * args.heads.values),
        row_(row),
        head_(head) {}

  // By one warp, in which lane l gets elements l, l + 32 and so on. Both come out with length 1.
  SLUICE_DEVICE void read_query_and_key(float (&query)[kOwnElements], float (&key)[kOwnElements]) const {
    const DeltaHeads& heads = args_.heads;
    const int key_head = heads.tiled ? head_ % heads.keys : head_ / (heads.values / heads.keys);
    const float* from = qkv_ + key_head * heads.key_size;
    float query_squares = 0, key_squares = 0;
#pragma unroll
    for (int i = 0; i < kOwnElements; ++i) {
      const int at = 32 * i + lane_index();
      query[i] = at < heads.key_size ? from[at] : 0;
      key[i] = at < heads.key_size ? from[key_width() + at] : 0;
      query_squares = fmaf(query[i], query[i], query_squares);
      key_squares = fmaf(key[i], key[i], key_squares);
    }
    const float query_factor = rsqrtf(across_lanes(query_squares, Plus{}) + 1e-6F);
    const float key_factor = rsqrtf(across_lanes(key_squares, Plus{}) + 1e-6F);
#pragma unroll
    for (int i = 0; i < kOwnElements; ++i) {
      query[i] *= query_factor;
      key[i] *= key_factor;
    }
  }

  SLUICE_DEVICE float value(int column) const {
    return qkv_[2 * key_width() + head_ * args_.heads.value_size + column];
  }
  SLUICE_DEVICE float log_decay() const { return args_.decay_rates[head_] * softplus(gates_[head_]); }
  SLUICE_DEVICE float strength() const { return 1 / (1 + expf(-gates_[args_.heads.values + head_])); }

  SLUICE_DEVICE void write(int column, float query_times_state) const {
    const DeltaHeads& heads = args_.heads;
    args_.out[(row_ * heads.values + head_) * heads.value_size + column] = query_times_state * rsqrtf(heads.key_size);
  }

 private:
  SLUICE_DEVICE int key_width() const { return args_.heads.keys * args_.heads.key_size; }

  const DeltaArgs& args_;
  const float* qkv_;
  const float* gates_;
  int64_t row_;
  int head_;
};

}  // namespace sluice::cuda
