#pragma once

// All that code outside the kernels must know of an op. No property has a default, so an op that is left out of
// properties(), or that leaves one out, does not compile.

#include <optional>
#include <utility>
#include <vector>

#include "plan/ops.h"

namespace sluice {

struct OpProperties {
  using Values = std::vector<Value>;
  using Weights = std::vector<const Weight*>;

  // Where the result goes.
  struct Result {
    static Result none() { return {std::nullopt, std::nullopt, false}; }
    static Result fresh(Value out) { return {out, std::nullopt, false}; }
    // Into the residual's buffer, if there is a residual.
    static Result over(std::optional<Value> residual, Value out) { return {out, residual, false}; }
    // The same, by an op that reads all of a row before it writes any, so that the residual may be an input too.
    static Result after_reading(std::optional<Value> residual, Value out) { return {out, residual, true}; }

    std::optional<Value> value;
    std::optional<Value> residual;
    bool may_overwrite_input;
  };

  // What a row of the result depends on, or leaves behind.
  enum class Reach {
    Rows,  // one row of each input
    ReadsCache,
    FillsCache,
    WholeRun,  // also the rows after it, or all before it, so a text cannot be cut into runs
  };

  // What the op does with weights that are large enough to place, repack or count.
  struct Matrices {
    enum class Use { None, LookedUp, Multiplied, Routed };  // a token multiplies only some of the routed ones

    static Matrices none() { return {Use::None, {}}; }
    Matrices(Use how, Weights which) : use(how), weights(std::move(which)) {}

    Use use;
    Weights weights;
  };

  OpProperties(Values inputs, Result where, Reach how_far, Matrices used)
      : reads(std::move(inputs)), result(where), reach(how_far), matrices(std::move(used)) {
    if (result.residual) reads.push_back(*result.residual);
  }

  Values reads;  // the residual last
  Result result;
  Reach reach;
  Matrices matrices;
};

// It points into the op.
OpProperties properties(const Op& op);

}  // namespace sluice
