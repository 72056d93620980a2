#pragma once

// Finding a model's drafting head, in its own files or in another.

#include "models/reader.h"

namespace sluice::models {

// Whether the checkpoint has the weights of a multi-token-prediction layer.
bool has_prediction_layer(Reader& model);

// Shapes do not tell two models of one size apart, but a head's file may have a copy of its model's embeddings.
void require_same_embeddings(Reader& model, Reader& head);

// That layer of `head`, which may be the model itself. Fails if it was made for another model.
Layer prediction_layer(Reader& model, Reader& head);

}  // namespace sluice::models
