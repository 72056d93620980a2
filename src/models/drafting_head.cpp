#include "models/drafting_head.h"

#include <cmath>
#include <numeric>

namespace sluice::models {
namespace {

std::vector<float> row_of(const Weight& weight, int64_t row) {
  std::vector<float> values(weight.columns);
  decode(weight.format, weight.row(row), values);
  return values;
}

// The mean cosine between some of two tables' rows.
double likeness(const Weight& one, const Weight& other) {
  constexpr int kSamples = 32;
  const auto dot = [](const std::vector<float>& a, const std::vector<float>& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  };
  double sum = 0;
  for (int sample = 0; sample < kSamples; ++sample) {
    const int64_t row = one.rows * sample / (2 * kSamples);  // the last rows may be padding
    const std::vector<float> a = row_of(one, row);
    const std::vector<float> b = row_of(other, row);
    const double lengths = std::sqrt(dot(a, a) * dot(b, b));
    sum += lengths > 0 ? dot(a, b) / lengths : 1;
  }
  return sum / kSamples;
}

void require_made_for(Reader& model, Reader& head) {
  const std::string path = head.checkpoint().path().string();
  require(head.architecture() == model.architecture() && head.width() == model.width() &&
              head.layer_count() == model.layer_count(),
          "the drafting head {} was made for another model: a {} of {} layers of {}, and not a {} of {} layers of {}",
          path, head.architecture(), head.layer_count(), head.width(), model.architecture(), model.layer_count(),
          model.width());
  require_same_embeddings(model, head);
}

}  // namespace

// Quantizing or fine-tuning leaves the cosines near 1, and those of another training run are near 0.
void require_same_embeddings(Reader& model, Reader& head) {
  if (!head.top().has("token_embd")) return;
  const Weight ours = model.top().matrix("token_embd");
  const Weight theirs = head.top().matrix("token_embd");
  require(ours.rows == theirs.rows && ours.columns == theirs.columns && likeness(ours, theirs) > 0.5,
          "the drafting head {} was made for another model: their token embeddings differ",
          head.checkpoint().path().string());
}

bool has_prediction_layer(Reader& model) {
  const std::vector<Layer> layers = model.drafting_layers();
  return !layers.empty() && (layers.front().has("nextn.eh_proj") || layers.front().has("nextn.h_proj"));
}

Layer prediction_layer(Reader& model, Reader& head) {
  require(has_prediction_layer(head), "{} has no multi-token-prediction head", head.checkpoint().path().string());
  if (&head != &model) require_made_for(model, head);
  return head.drafting_layers().front();
}

}  // namespace sluice::models
