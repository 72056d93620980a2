#pragma once

// Models in the standard Hugging Face cache, which HF_HOME or HF_HUB_CACHE names.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::hub {

struct Progress {
  std::string_view file;
  uint64_t done = 0;     // bytes of the file on disk
  uint64_t total = 0;    // equals `done` in a file's last report
  uint64_t resumed = 0;  // the part of `done` that an earlier download left
};

struct PullOptions {
  std::string file;                    // the GGUF file to take, whatever the reference's QUANT
  std::string token;                   // in place of HF_TOKEN
  bool offline = false;                // as HF_HUB_OFFLINE: the hub is never asked
  bool must_update = false;            // a cached model does not make up for an update that fails
  bool with_head = false;              // also brings a drafting head that lies beside the model
  bool head_is_block_drafter = false;  // a DFlash file, and not an mtp- one
  bool with_mmproj = false;            // also brings an image encoder
  // Gets a GGUF architecture or a model_type as soon as a download shows it. An Error from it ends the download.
  std::function<void(std::string_view)> check_family;
  std::function<void(const Progress&)> on_progress;  // called often, and only for files that are being downloaded
  std::function<bool()> cancelled;                   // polled; true fails the pull and keeps its bytes for resuming
};

struct LocalModel {
  std::filesystem::path path;           // a GGUF file (the first of a split one) or a folder of safetensors
  std::filesystem::path head;           // empty if there is none
  std::filesystem::path block_drafter;  // likewise
  std::filesystem::path mmproj;         // likewise
};

// Brings the model REPO[:QUANT], or that of a page's address, into the cache unless it is there. A cached model needs
// no network. Honours HF_TOKEN, HF_ENDPOINT and HF_HUB_OFFLINE.
LocalModel pull(std::string_view reference, const PullOptions& options = {});

// The image encoder in a GGUF file's folder, unless it might be another model's. Empty if there is none.
std::filesystem::path mmproj_beside(const std::filesystem::path& model);

struct CachedModel {
  std::string reference;  // for which `pull` gives this model
  LocalModel model;
  uint64_t bytes = 0;
};

// Those that are whole, by reference. It does not use the network.
std::vector<CachedModel> cached_models();

// Deletes one quantization, or without :QUANT the whole repository, and returns the bytes that this freed.
uint64_t remove_cached(std::string_view reference);

}  // namespace sluice::hub
