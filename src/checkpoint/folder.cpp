#include "checkpoint/folder.h"

#include <utility>

#include "checkpoint/compressed_tensors.h"
#include "checkpoint/folder_names.h"
#include "checkpoint/json.h"
#include "checkpoint/model_file.h"
#include "checkpoint/safetensors.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// The hub's cache keeps a model in models--OWNER--NAME/snapshots/COMMIT.
std::string model_name(const fs::path& folder) {
  std::error_code ignored;
  const fs::path resolved = fs::canonical(folder, ignored);
  const std::string repository = resolved.parent_path().parent_path().filename();
  if (!repository.starts_with("models--")) return resolved.filename();
  return repository.substr(repository.rfind("--") + 2);
}

[[noreturn]] void fail_without_config(const fs::path& folder) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    require(entry.path().extension() != ".gguf", "{} has no config.json; to run a GGUF file, pass the file, such as {}",
            folder.string(), entry.path().string());
  }
  require(!is_listed(folder / "snapshots"), "{} is a repository in the hub's cache; use -hf, or pass a model in {}",
          folder.string(), (folder / "snapshots").string());
  fail("{} is not a model folder: it has no config.json", folder.string());
}

Tensors rename_tensors(Tensors stored, const Settings& settings) {
  const auto model_type = settings.get<std::string>("general.architecture", "");
  Tensors tensors;
  for (auto& [name, tensor] : stored) {
    if (name.ends_with("rotary_emb.inv_freq")) continue;  // older files store it, and transformers recomputes it
    if (is_beside_text_model(name)) continue;
    const bool is_new = tensors.try_emplace(gguf_weight_name(name, model_type), tensor).second;
    require(is_new, "the model has the tensor {} under two names", tensor.source_name);
  }
  // Of two tied tensors, a writer may keep either.
  if (settings.get<bool>("config.tie_word_embeddings", false) && !tensors.contains("token_embd.weight")) {
    if (auto head = tensors.extract("output.weight")) tensors.emplace("token_embd.weight", std::move(head.mapped()));
  }
  return tensors;
}

}  // namespace

Contents read_folder(const fs::path& folder) {
  Settings settings;
  if (const fs::path config = folder / "config.json"; is_listed(config)) {
    translate_config(read_json_settings(config), settings);
  } else if (!is_listed(folder / "tokenizer.json")) {
    fail_without_config(folder);
  }
  if (const fs::path config = folder / "generation_config.json"; is_listed(config)) {
    translate_generation_config(read_json_settings(config), settings);
  }
  settings.set("general.name", model_name(folder));

  Contents stored = read_safetensors(folder);
  convert_compressed_tensors(settings, stored);
  Tensors tensors = rename_tensors(std::move(stored.tensors), settings);
  return {std::move(stored.files), std::move(settings), std::move(tensors)};
}

}  // namespace sluice
