#pragma once

#include <memory>
#include <string>

#include "setup/chat_images.h"
#include "setup/loading.h"
#include "sluice/sluice.h"

namespace sluice::api {

struct LoadedModel {
  std::unique_ptr<Model> model;
  std::string device;
  std::unique_ptr<ChatCodec> codec;  // null if the model's own template is unusable, which hinders only chat
  std::string codec_error;
  std::unique_ptr<ChatImages> images;
  std::unique_ptr<Engine> engine;  // last, since its thread uses the rest
};

}  // namespace sluice::api

struct sluice_model {
  std::shared_ptr<const sluice::api::LoadedModel> loaded;  // which its replies share
};
