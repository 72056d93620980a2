#include "models/registry.h"

#include <algorithm>
#include <set>

#include "checkpoint/conversion.h"
#include "checkpoint/printable.h"
#include "models/block_drafter.h"
#include "models/drafting_head.h"
#include "models/family.h"
#include "models/reader.h"
#include "models/rope.h"
#include "models/vision/tower.h"

namespace sluice {
namespace {

using models::Architecture;
using models::Family;
using models::Reader;

struct Member {
  const Family& family;
  std::string_view architecture;
};

Member find_family(std::string_view name) {
  std::string known;
  for (const Family& family : models::all_families()) {
    for (const Architecture& each : family.architectures) {
      if (name == each.name || std::ranges::count(each.model_types, name) > 0) return {family, each.name};
      if (!each.is_head) known += fmt::format("{}{}", known.empty() ? "" : ", ", each.name);
    }
  }
  fail("unknown model family \"{}\"; sluice runs {}", printable(name), known);
}

Reader open_reader(const Checkpoint& checkpoint) {
  const Settings& settings = checkpoint.settings();
  const std::string path = checkpoint.path().string();
  require(!checkpoint.is_folder() || settings.contains("general.architecture"), "{} has no config.json", path);
  const auto type = settings.get<std::string>("general.type", "model");
  require(type != "adapter" && type != "imatrix" && type != "mmproj", "{} is not a language model: its type is {}",
          path, type);

  const auto name = settings.get<std::string>("general.architecture");
  const Member member = find_family(name);
  // A GGUF file's keys begin with the name that it gives.
  return {checkpoint, member.family, checkpoint.is_folder() ? member.architecture : std::string_view(name)};
}

// Calls `read` with the checkpoint's reader. A refusal says if the file is Ollama's, since another then works.
template <class Read>
auto with_reader(const Checkpoint& checkpoint, const Read& read) {
  try {
    Reader model = open_reader(checkpoint);
    return read(model);
  } catch (const Error& error) {
    if (!models::is_from_ollama(checkpoint)) throw;
    fail("{}. The file has Ollama's own layout; use a GGUF file from llama.cpp's converter", error.what());
  }
}

HeadPresence head_presence(Reader& model) {
  const auto is_its_own = [&](const Architecture& each) { return each.is_head && each.name == model.architecture(); };
  if (std::ranges::any_of(model.family().architectures, is_its_own)) return HeadPresence::Alone;
  if (!model.family().runs_drafting_head || !models::has_prediction_layer(model)) return HeadPresence::None;
  const auto first = model.tensors().lower_bound("blk.0.");
  const bool has_layers = first != model.tensors().end() && first->first.starts_with("blk.0.");
  return has_layers ? HeadPresence::WithModel : HeadPresence::Alone;
}

void require_whole_model(Reader& model) {
  require(head_presence(model) != HeadPresence::Alone,
          "{} is only a drafting head; name its model with -m, and this with -md", model.checkpoint().path().string());
}

// Refuses weights that mean something other than what is stored. A family's own settings are its reader's to check.
void require_plain_weights(const Reader& model) {
  const Checkpoint& checkpoint = model.checkpoint();
  const Settings& settings = checkpoint.settings();
  if (checkpoint.tensors().empty()) {
    fail("{} has no weights{}", checkpoint.path().string(),
         checkpoint.is_folder() ? ": sluice reads model.safetensors, or model.safetensors.index.json and its shards"
                                : ", only a vocabulary or settings");
  }
  const auto method = model.config<std::string>("quantization_config.quant_method", "");
  // The family takes its packed weights, and fails on any other of an unknown type.
  if (!method.empty() && method == model.family().folder.quantization) return;
  const bool is_readable = is_converted(settings);
  for (const auto& [key, entry] : settings.entries()) {
    if (!is_readable && (key.starts_with("config.quantization_config.") || key.starts_with("config.quantization."))) {
      fail(
          "config.json has a quantization_config ({}), which sluice does not read; use the unquantized model or a GGUF "
          "file",
          method.empty() ? "of an unnamed method" : printable(method));
    }
    if (key.find("hadamard") != std::string::npos) {
      fail("the model's setting {} asks for a Hadamard transform, which sluice does not implement",
           settings.source_name(key));
    }
  }
  require_known_formats(model.tensors());
}

void give_tower(Reader& model, const Tower& tower) {
  const auto serves = [&](std::string_view beginning) { return model.architecture().starts_with(beginning); };
  require(std::ranges::any_of(tower.traits().architectures, serves),
          "the image encoder in {} was made for another family than {}", tower.traits().checkpoint->path().string(),
          model.architecture());
  require(!model.embedding(), "the model gives vectors of texts, and takes no images");
  model.set_tower(&tower);
}

Plan with_encoder(Plan finished, const Tower& tower) {
  PlanBuilder plan = PlanBuilder::begin_image_pass(std::move(finished));
  tower.encode(plan);
  return std::move(plan).finish_with_image(tower.traits().most_tokens, tower.traits().bidirectional);
}

// The ids that any of the settings gives, alone or in a list, in increasing order.
std::vector<Token> listed_tokens(const Settings& settings, std::initializer_list<std::string_view> keys) {
  std::set<Token> tokens;
  for (const std::string_view key : keys) {
    const auto found = settings.entries().find(key);
    if (found == settings.entries().end()) continue;
    const bool is_one = std::holds_alternative<int64_t>(found->second);
    for (const Token token : is_one ? std::vector{settings.get<int>(key)} : settings.get<std::vector<int>>(key, {})) {
      if (token >= 0) tokens.insert(token);
    }
  }
  return {tokens.begin(), tokens.end()};
}

int64_t count_parameters(const Tensors& tensors) {
  int64_t count = 0;
  for (const auto& [name, tensor] : tensors) {
    if (name == "rope_freqs.weight" || name.ends_with(".scales") || name.ends_with(".scale")) continue;
    const int per_element = name.ends_with(".blocks") ? 2 : 1;  // packed nibbles
    count += tensor.rows * tensor.columns * per_element;
  }
  return count;
}

}  // namespace

void require_known_family(std::string_view name) { find_family(name); }

ModelInfo describe(const Checkpoint& checkpoint, const EmbeddingOptions& embedding) {
  return with_reader(checkpoint, [&](Reader& model) {
    require_whole_model(model);
    return ModelInfo{
        .family = model.architecture(),
        .name = printable(model.settings().get<std::string>("general.name", checkpoint.path().stem())),
        .layers = model.layer_count(),
        .width = model.width(),
        .trained_context = models::trained_context(model),
        .parameters = count_parameters(model.tensors()),
        .embedding = read_embedding_info(checkpoint, embedding),
    };
  });
}

GenerationDefaults generation_defaults(const Checkpoint& checkpoint) {
  const Settings& settings = checkpoint.settings();
  GenerationDefaults defaults{
      .temperature = settings.find<float>("general.sampling.temp"),
      .top_k = settings.find<int>("general.sampling.top_k"),
      .top_p = settings.find<float>("general.sampling.top_p"),
      .min_p = settings.find<float>("general.sampling.min_p"),
      .repeat_penalty = settings.find<float>("general.sampling.penalty_repeat"),
      .penalty_window = settings.find<int>("general.sampling.penalty_last_n"),
      .end_tokens = listed_tokens(settings, {"generation_config.eos_token_id", "config.eos_token_id"}),
      .suppressed_tokens =
          listed_tokens(settings, {"generation_config.suppress_tokens", "tokenizer.ggml.suppress_tokens"}),
  };
  if (defaults.top_k) defaults.top_k = std::max(*defaults.top_k, 0);  // some publishers write -1 for all
  return defaults;
}

HeadPresence drafting_head_in(const Checkpoint& checkpoint) { return with_reader(checkpoint, head_presence); }

std::string_view drafting_head_type(const Checkpoint& checkpoint) {
  return with_reader(checkpoint, [](Reader& head) -> std::string_view {
    if (head.architecture() != models::kBlockDrafter) return "draft-mtp";
    return models::has_selector(head) ? "draft-dflash2" : "draft-dflash";
  });
}

Plan build_plan(const Checkpoint& checkpoint, Format key_format, Format value_format, const EmbeddingOptions& embedding,
                const Checkpoint* head, const Tower* tower) {
  return with_reader(checkpoint, [&](Reader& model) {
    require_plain_weights(model);
    require_whole_model(model);
    require(model.family().may_have_experts || model.get<int>("expert_count", 0) == 0,
            "the model is a mixture of experts, which sluice's {} does not implement", model.architecture());
    model.ignore("tensor_data_layout");
    model.ignore("pooling_type");  // read_embedding_info reads it
    model.set_embedding(read_embedding_info(checkpoint, embedding));
    require(!model.embedding() || model.family().may_embed,
            "sluice's {} only generates text, and does not pool it into vectors or scores", model.architecture());

    std::optional<Reader> apart;
    if (head != nullptr && head != &checkpoint) apart.emplace(open_reader(*head));
    const bool drafts_blocks = apart && apart->architecture() == models::kBlockDrafter;
    if (head != nullptr && !drafts_blocks) {
      require(model.family().runs_drafting_head, "sluice runs no drafting head for {} models", model.architecture());
      model.set_head(apart ? &*apart : &model);
    }

    if (tower != nullptr) give_tower(model, *tower);

    PlanBuilder plan(key_format, value_format);
    const Value result = model.family().forward(plan, model);
    model.require_all_used();
    Plan done = drafts_blocks       ? models::finish_with_block_drafter(std::move(plan), result, model, *apart)
                : model.embedding() ? std::move(plan).finish_with_vectors(result)
                                    : std::move(plan).finish(result);
    if (tower != nullptr) done = with_encoder(std::move(done), *tower);
    for (const MappedFile& file : checkpoint.files()) done.files.push_back(&file);
    for (const Checkpoint* other : {head, tower != nullptr ? tower->traits().checkpoint : nullptr}) {
      if (other == nullptr || other == &checkpoint) continue;
      for (const MappedFile& file : other->files()) done.files.push_back(&file);
    }
    return done;
  });
}

}  // namespace sluice
