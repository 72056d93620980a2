#pragma once

// From arguments to what the engine and the chat codec take.

#include <memory>

#include "engine/model.h"
#include "setup/arguments.h"
#include "text/chat/codec.h"

namespace sluice {

// All but the path, which may take a download.
ModelOptions model_options(const ModelArguments& arguments);

// The model must outlive it.
std::unique_ptr<ChatCodec> open_codec(const Model& model, const ChatArguments& arguments);

// Model::new_request with the flags laid over it. Fails if one is out of range.
Request new_request(const Model& model, const SamplingArguments& sampling);

}  // namespace sluice
