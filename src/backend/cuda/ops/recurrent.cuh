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

}  // namespace sluice::cuda
