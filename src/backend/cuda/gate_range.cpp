#include "backend/cuda/gate_range.h"

#include <vector>

namespace sluice::cuda {
namespace {

// F16 keeps 2^-39 of a bound, so under this one no value is off by more than 2^-21. Activations bend at about 1, which
// keeps a trained model's ordinary values far above that.
constexpr float kLargestFixedBound = 0x1p18F;

}  // namespace

GateRange::GateRange(Lowering& lowering, const ProductInput& in, const Input& input, const Matrix& matrix, int experts,
                     float* room, int64_t lines) {
  const std::vector<float> weights = bounding_weights(lowering.plan, input);
  const float bound = lowering.weights.gated_bound(matrix, experts, weights);
  if (bound <= kLargestFixedBound) {
    scale_ = scale_for_f16(bound);
    return;
  }
  // The longest gate row times its up row. The source's weights include the operand's scale.
  const auto width = static_cast<float>(weights.size());
  const float lengths = lowering.weights.gated_bound(matrix, experts, std::vector<float>(weights.size(), 1)) / width;
  const float gain = lengths / in.operand().scale / in.operand().scale;
  args_ = {.source = in.source(), .gain = gain, .scales = room, .inverses = room + lines};
}

void GateRange::prepare(const Queue& queue, int tokens, const int32_t* lines, int copies) const {
  if (args_.scales == nullptr) return;
  GateScalesArgs args = args_;
  args.tokens = tokens;
  args.lines = lines;
  args.copies = copies;
  find_gate_scales(queue, args);
}

}  // namespace sluice::cuda
