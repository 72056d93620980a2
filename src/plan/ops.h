#pragma once

// The closed set of ops. Each comment is the op's definition, which tests/reference follows in F64.

#include <cstdint>
#include <limits>
#include <optional>
#include <variant>
#include <vector>

#include "checkpoint/weight.h"
#include "plan/activation.h"

namespace sluice {

// An activation: a row of floats for each token of a step. It indexes Plan::values.
struct Value {
  int id = -1;
  bool operator==(const Value&) const = default;
};

// x * weight / sqrt(mean(x^2) + epsilon) + bias. A layer norm first subtracts the mean of x.
struct Norm {
  enum class Kind { Rms, Layer };
  std::vector<float> weight;
  float epsilon = 0;
  Kind kind = Kind::Rms;
  std::vector<float> bias;  // empty, or as many as `weight`
  int groups = 1;           // equal parts of x, each with a mean of its own

  int group_size() const { return static_cast<int>(weight.size()) / groups; }
  // A Combine takes any norm. Other ops take only a plain one.
  bool is_plain() const { return kind == Kind::Rms && bias.empty() && groups == 1; }
};

// What a product multiplies: a value, normalised first if there is a norm.
struct Input {
  Value value;
  std::optional<Norm> norm;
};

struct Projection {
  Weight weight;
  std::vector<float> bias;  // empty, or one a row
};

struct Heads {
  int queries = 0;
  int kv = 0;  // query head h reads KV head h / (queries / kv)
  int size = 0;
};

// Where a patch or a token lies in its image. Text is at 0, 0.
struct Cell {
  int row = 0;
  int column = 0;
};

// Pair i of a head turns by position * frequencies[i] and is multiplied by `magnitude`. The pairs cover the first
// 2 * frequencies.size() elements, and the rest pass through. With no frequencies, nothing turns.
struct Rope {
  enum class Pairing { Adjacent, HalfSplit };
  std::vector<float> frequencies;
  Pairing pairing = Pairing::HalfSplit;
  float magnitude = 1;
  // With a period, the whole of each query is multiplied by 1 + query_gain * ln(1 + floor(position / query_period)).
  float query_gain = 0;
  int query_period = 0;
  // Empty, or one a pair. A pair whose axis is not Position adds the row or the column of the token's cell.
  enum class Axis : int32_t { Position, Row, Column };
  std::vector<Axis> axes;
};

// Elements [offset, offset + width) of each head's row in a cache slot.
struct CacheView {
  int slot = 0;
  int offset = 0;
  int width = 0;
  // Unless 0, rows pass through a Hadamard op of this order before they are stored, and so do the queries for such
  // keys. That changes no score, and spreads a row's outliers, which would take up all of a 4-bit code's range.
  int hadamard = 0;
};

// out = the table's row for the token's id, position, segment or cell, times `scale`, + residual. With a residual,
// `out` takes over its buffer.
struct Embed {
  enum class Index { Token, Position, Segment, Row, Column };
  Weight table;
  Value out;
  float scale = 1;
  Index index = Index::Token;
  std::optional<Value> residual;
};

// How the latest tokens pick rows of a table. With t[0] the token and t[i] the one i positions before it, the hash of
// order n is the XOR of t[i] * multipliers[i] for i < n, in 64 bits. What lies before the first position, or at or
// before an earlier `boundary` token, counts as that token. The heads form an equal run for each order from 2 on, and
// a head picks row first_row + hash % rows.
struct NgramHash {
  static constexpr int kMaxOrder = 8;
  struct Head {
    int64_t first_row = 0;
    int64_t rows = 0;
  };
  std::vector<uint64_t> multipliers;
  std::vector<Head> heads;
  int boundary = 0;

  int order() const { return static_cast<int>(multipliers.size()); }
};

// out = the row that each head picks, side by side. The table may be larger than memory, so it stays in its files. The
// slot has each position's token, in the 32 bits of its row.
struct NgramEmbed {
  NgramHash hash;
  std::vector<Weight> table;  // its consecutive parts
  int slot = 0;
  Value out;
};

// out = the parts' weight * in + bias, side by side, + residual. With a residual, `out` takes over its buffer.
struct Linear {
  Input in;
  std::vector<Projection> parts;
  std::optional<Value> residual;
  Value out;
};

// out = gated(gate * in, up * in)
struct GatedLinear {
  Input in;
  Weight gate;
  Weight up;
  Value out;
  Gating gating;
};

// `in` has a head for each matrix. A head of `out` is the matrix times the head's first columns, followed by the rest
// of the head as it is.
struct HeadLinear {
  Value in;
  std::vector<Weight> matrices;  // all of one format and shape
  Value out;
};

// Arithmetic within a row. Each step but the first and `scale` may be absent.
struct Combination {
  int first_column = 0;                          // x = the columns of `in` from here, as many as `out` has
  std::optional<Norm> norm;                      // of each run of x that is as long as the norm's weight
  Activation activation = Activation::Identity;  // x = activation(x)
  std::optional<Value> gate;                     // x = gated(gate, x); a gate of width 1 serves the whole row
  Gating gating;
  std::optional<Value> residual;  // x += residual, and `out` takes over its buffer
  float scale = 1;                // x *= scale
  float softcap = 0;              // x = softcap * tanh(x / softcap)
};

struct Combine : Combination {
  Value in;
  Value out;
  bool in_place = false;  // `out` takes over the buffer of `in`; only for an activation alone
};

// The next three ops are for a model with several residual streams (hyper-connections), which lie side by side.

// out = the mean over the streams of in * sigmoid(gates)
struct MixStreams {
  Value in;
  Value gates;  // as wide as `in`
  Value out;
};

// Stream s of out = in * gain * sigmoid(gates[s]) + residual. Without gates each stream takes `in` as it is. With a
// residual, `out` takes over its buffer.
struct SpreadStreams {
  Value in;
  std::optional<Value> gates;
  float gain = 1;
  std::optional<Value> residual;
  Value out;
};

// out[s] = sign(d) * sqrt(max(|d|, 1e-6)), where d = stream s of `first` . that of `second` / sqrt(a stream's width)
struct MatchStreams {
  Value first;
  Value second;
  Value out;
};

// How a token's experts are chosen from its router logits, and weighted.
//  1. An expert's score is the softmax of all the logits, or its own logit's sigmoid. Its selection score is that
//     plus its selection bias.
//  2. The experts form `groups` equal runs. A group's score is the sum of its best `group_best` selection scores, and
//     only experts of the best `groups_used` groups may be chosen.
//  3. The `used` best selection scores are chosen. Here and among groups, a tie goes to the lower index.
//  4. An expert's weight is its score, divided by (the sum of the chosen scores + 1e-20) if `renormalize`, times
//  `scale`.
struct Routing {
  enum class Scoring { Softmax, Sigmoid };
  int used = 0;
  Scoring scoring = Scoring::Softmax;
  std::vector<float> selection_bias;  // empty, or one an expert
  int groups = 1;
  int groups_used = 1;
  int group_best = 1;  // 1 or 2
  bool renormalize = false;
  float scale = 1;
  std::vector<float> expert_scales;  // empty, or a further factor of each expert's weight
};

// out = the indices of the chosen experts as floats, best first, and then their weights: 2 * used in all. Logits that
// are not finite still give distinct indices in range.
struct Route : Routing {
  Value logits;
  Value out;
};

// One matrix of every expert.
struct ExpertWeights {
  std::vector<Weight> matrices;  // one an expert, all of one format and shape
  std::vector<float> bias;       // empty, or one a row, expert after expert
};

// out = residual + the sum, in the order of `routes`, of weight * down(gated(gate(in), up(in))), where each of the
// three is the expert's matrix and bias. Without gate matrices it is down(activation(up(in))). With a residual, `out`
// takes over its buffer. That may be the input's too, so a back end reads all of a row before it writes any.
struct Experts {
  Input in;
  Value routes;  // a Route's output
  ExpertWeights gate;
  ExpertWeights up;
  ExpertWeights down;
  std::optional<Value> residual;
  Value out;
  Gating gating;

  int count() const { return static_cast<int>(up.matrices.size()); }
  bool has_gate() const { return !gate.matrices.empty(); }
  // The first expert's two or three matrices, in the order of their use.
  std::vector<Weight> one_expert() const {
    if (!has_gate()) return {up.matrices.front(), down.matrices.front()};
    return {gate.matrices.front(), up.matrices.front(), down.matrices.front()};
  }
};

// Splits `qkv` into query, key and value heads, normalises each head where there is a norm, rotates
// queries and keys, and stores keys and values at the token's position. out = the queries.
struct RopeAndStore {
  Value qkv;
  Heads heads;
  std::optional<Norm> query_norm;
  std::optional<Norm> key_norm;
  Rope rope;
  CacheView keys;
  CacheView values;
  Value out;
  std::optional<Norm> value_norm;
  bool stores = true;  // if not, `qkv` has only queries, for the keys and values of an earlier op
};

// Multi-head latent attention (MLA), in its absorbed form.
// Stores `latent` at the token's position, as the one key head that all queries share: its first elements normalised,
// and the rest rotated. out = the queries, with the same elements of each head rotated.
struct RopeAndStoreLatent {
  Value queries;
  Value latent;
  Norm norm;
  Rope rope;
  CacheView keys;
  Value out;
};

// What chooses the blocks of sparse attention. A block is `block` positions from a multiple of that, and is complete
// from its last position on.
struct Indexer {
  int heads = 0;  // of queries; there is one of keys
  int size = 0;
  int block = 0;
  int slot = 0;  // F16. A block's last position has the block's key, and the others have their own.
};

// `in` has the query heads and then the token's key. A block's key is the mean of its tokens' keys, each rounded to
// F16, which is then normalised, and rotated as at the block's first position. out = the queries, normalised and
// rotated.
struct StoreBlockKeys {
  Value in;
  Indexer indexer;
  Norm query_norm;
  Norm key_norm;
  Rope rope;
  Value out;
};

// A block scores the sum over the heads of max(0, query . the block's key). out = the numbers of the best complete
// blocks as floats, in ascending order. A tie goes to the lower number. Until there are too many, it is 0, 1, 2 and so
// on.
struct SelectBlocks {
  Value queries;
  Indexer indexer;
  Value out;
};

// Of the complete blocks a token sees only the chosen ones, even if that leaves out the token itself. It sees all
// positions after them.
struct ChosenBlocks {
  Value numbers;  // a SelectBlocks' output
  int block = 0;
};

// The last position that a token sees. A window starts from the token's own position in either case. Here and in Pool,
// each token that the text pass generates is a run of its own.
enum class Visibility {
  Causal,  // its own
  Run,     // the last of its run, which makes attention bidirectional
  Image,   // the same in a run that is marked bidirectional, and otherwise its own
};

// For each head, out = softmax(cap(scale * query . keys)) . values, over the positions that the token sees.
// The values have a slot of their own, or are the first elements of the keys.
struct Attention {
  Value queries;
  Heads heads;
  CacheView keys;
  CacheView values;
  float scale = 1;
  int window = 0;     // keys a query sees up to its own, which is included; 0: all
  float softcap = 0;  // cap(s) = softcap * tanh(s / softcap); 0: none
  Value out;
  std::vector<float> sinks;  // empty, or for each head one more score in its softmax, whose value is 0
  Visibility visibility = Visibility::Causal;
  std::optional<ChosenBlocks> blocks;  // only for plain causal attention, with values in a slot of their own
};

// Each `order` consecutive columns are multiplied by the matrix H[i][j] = (-1)^popcount(i & j) / sqrt(order), which is
// its own inverse.
struct Hadamard {
  static constexpr int kMaxOrder = 256;
  Value in;
  int order = 0;  // a power of two from 32 on
  Value out;
};

// For each column, out = activation(bias + the sum over i of taps[i] * `in` at position - (taps.size() - 1) + i), where
// `in` is 0 before the first position. The slot's state is the latest rows of `in`.
struct ShortConvolution {
  Value in;
  std::vector<std::vector<float>> taps;  // each has a weight a column
  int slot = 0;
  Value out;
  std::vector<float> bias;  // empty, or one a column
  Activation activation = Activation::Silu;
};

struct DeltaHeads {
  int keys = 0;  // and as many queries
  int values = 0;
  int key_size = 0;
  int value_size = 0;
  bool tiled = false;  // value head h has key head h % keys, and not h / (values / keys)

  int key_head(int head) const { return tiled ? head % keys : head / (values / keys); }
};

// The gated delta rule (arXiv 2412.06464). `qkv` has query, key and value heads; `gates` has each value head's a, and
// then each one's b. q and k are divided by sqrt(the sum of their squares + 1e-6). The slot's state is a matrix S for
// each value head, 0 at first, and each token does
//   S *= exp(decay_rate * softplus(a));  S += k (sigmoid(b) * (v - k . S));  out = q . S / sqrt(key_size)
struct GatedDelta {
  Value qkv;
  Value gates;
  DeltaHeads heads;
  std::vector<float> decay_rates;  // one a value head
  int slot = 0;
  Value out;
};

struct ScanHeads {
  int heads = 0;
  int size = 0;
  int groups = 0;  // head h has the B and C of group h / (heads / groups)
  int state_size = 0;
};

// Mamba-2's selective scan (arXiv 2405.21060). `in` has each head's x, then each group's B, and then each one's C;
// `steps` has a number for each head, whose softplus is dt. The slot's state is a matrix S for each head, 0 at first,
// and each token does
//   S = exp(decay_rate * dt) * S + B (dt * x);  out = C . S + skip * x
struct SelectiveScan {
  Value in;     // [heads * size + 2 * groups * state_size]
  Value steps;  // [heads]
  ScanHeads heads;
  std::vector<float> decay_rates;  // one a head
  std::vector<float> skips;        // one a head
  int slot = 0;
  Value out;  // [heads * size]
};

// A convolution within a run, whose weights depend on the token. With `in` 0 before the run's first token,
//   out[c] = the sum over t of (taps[t][c] + offsets[first_offset + (t * width + c) / group]) * `in`[c] t tokens before
struct BlockConvolution {
  Value in;
  Value offsets;
  int first_offset = 0;
  int group = 1;            // columns that share an offset
  std::vector<float> taps;  // [taps][width]
  Value out;
};

// out = the indices of the `count` largest logits as floats, then those logits, and then `extra`. The largest is first,
// and among equals the lowest index. Logits that are not finite still give indices in range.
struct Candidates {
  static constexpr int kMaxCount = 256;
  Value logits;
  int count = 0;
  std::optional<Value> extra;
  Value out;
};

// out = the rows of `in` that the step lists as outputs. Any op that fills no cache may run on those alone.
struct SelectRows {
  Value in;
  Value out;
};

// out = for each of the step's outputs, the first or the last row that its run has in `in`, or the mean of those rows,
// added in order.
struct Pool {
  enum class Kind { Mean, First, Last };
  Value in;
  Kind kind = Kind::Mean;
  Value out;
};

// out = rows of a port, from the one that each run names on. A port that relays has those of the step's tokens.
struct Feed {
  int port = 0;
  Value out;
};

// Leaves each output's row of `in` in a port: for the host, or in the row that the output names. In a port that
// relays, it leaves each token's.
struct Emit {
  Value in;
  int port = 0;
};

// The next three ops carry images. What enters and leaves the device for them goes through the media port, which is in
// the host's memory.

// Within the step's spans, out = the columns from `first_column` on of the rows that the host brings, + residual if it
// `adds`. Elsewhere it is the residual, whose buffer it takes over. Only the Image pass may go without one.
struct Splice {
  int first_column = 0;
  std::optional<Value> residual;
  bool adds = false;
  Value out;
};

struct Bounds {
  float lowest = -std::numeric_limits<float>::infinity();
  float highest = std::numeric_limits<float>::infinity();
  bool operator==(const Bounds&) const = default;
};

// The columns of `out` from `first_column` on = `group` consecutive rows of `in` side by side, kept within the bounds.
// The others are those of `rest`, whose buffer it takes over. Only the Image pass may have groups.
struct Copy {
  Value in;
  int group = 1;
  Bounds bounds;
  int first_column = 0;
  std::optional<Value> rest;
  Value out;
};

// Gives the host `in`, as the columns from `first_column` on of an image's rows.
struct Deliver {
  Value in;
  int first_column = 0;
};

// Delivers each output's logits and draws its token, as backend/sampling.h defines. It ends its pass.
struct Sample {
  Value logits;
};

using Op = std::variant<Embed, Feed, Linear, GatedLinear, HeadLinear, Combine, Route, Experts, RopeAndStore,
                        RopeAndStoreLatent, Attention, Hadamard, ShortConvolution, GatedDelta, SelectiveScan,
                        SelectRows, Pool, Emit, Sample, NgramEmbed, MixStreams, SpreadStreams, MatchStreams,
                        StoreBlockKeys, SelectBlocks, BlockConvolution, Candidates, Splice, Copy, Deliver>;

}  // namespace sluice
