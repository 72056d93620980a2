// What the plans hold, and what is refused. tests/e2e compares their logits with transformers'.

#include <cmath>
#include <random>

#include "checkpoint/files.h"
#include "models/names.h"
#include "models/registry.h"

namespace sluice::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::Key;

constexpr uint64_t kWidth = 16, kKvWidth = 8, kHidden = 24, kVocabulary = 10;

// Two layers, each with two query heads and one KV head of 8.
TestTensors llama_tensors() {
  TestTensors tensors = {{"token_embd.weight", filled({kVocabulary, kWidth})},
                         {"output_norm.weight", filled({kWidth})}};
  const std::map<std::string, std::vector<uint64_t>> shapes = {
      {"attn_norm", {kWidth}},         {"attn_q", {kWidth, kWidth}},      {"attn_k", {kKvWidth, kWidth}},
      {"attn_v", {kKvWidth, kWidth}},  {"attn_output", {kWidth, kWidth}}, {"ffn_norm", {kWidth}},
      {"ffn_gate", {kHidden, kWidth}}, {"ffn_up", {kHidden, kWidth}},     {"ffn_down", {kWidth, kHidden}},
  };
  for (const int layer : {0, 1}) {
    for (const auto& [name, shape] : shapes) tensors[fmt::format("blk.{}.{}.weight", layer, name)] = filled(shape);
  }
  return tensors;
}

template <class T>
std::vector<T> ops_of(const Plan& plan) {
  std::vector<T> found;
  for (const Op& op : plan.ops) {
    if (const T* each = std::get_if<T>(&op)) found.push_back(*each);
  }
  return found;
}

Rope rope_of(const Checkpoint& checkpoint) { return ops_of<RopeAndStore>(build_plan(checkpoint)).front().rope; }

std::vector<int> windows_of(const Checkpoint& checkpoint) {
  std::vector<int> windows;
  for (const Attention& attention : ops_of<Attention>(build_plan(checkpoint))) windows.push_back(attention.window);
  return windows;
}

void expect_frequencies(const Rope& rope, const std::vector<float>& expected) {
  ASSERT_EQ(rope.frequencies.size(), expected.size());
  for (size_t i = 0; i < expected.size(); ++i) EXPECT_NEAR(rope.frequencies[i] / expected[i], 1, 1e-6) << i;
}

// A damaged checkpoint either gives a plan whose weights can all be read, or one line that says why not.
void expect_plan_or_one_line(const std::filesystem::path& path) {
  try {
    const Checkpoint checkpoint = Checkpoint::open(path);
    describe(checkpoint);
    generation_defaults(checkpoint);
    EXPECT_GT(build_plan(checkpoint).vocabulary(), 0);
    for (const auto& [name, tensor] : checkpoint.tensors()) {
      std::vector<float> values(tensor.rows * tensor.columns);
      decode(*tensor.format, tensor.data, values);
    }
  } catch (const Error& error) {
    EXPECT_EQ(std::string_view(error.what()).find('\n'), std::string_view::npos) << error.what();
  }
}

class Models : public ::testing::Test {
 protected:
  Checkpoint gguf(std::map<std::string, std::string> changed = {}) const {
    changed.insert(settings_.begin(), settings_.end());
    return Checkpoint::open(folder_.write("tiny.gguf", GgufFile{changed, tensors_}.bytes()));
  }

  // Of two members with one key, the later counts.
  static std::string config(const std::string& changed) {
    return R"({"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24,
               "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 256, "vocab_size": 10)" +
           (changed.empty() ? "" : ", " + changed) + "}";
  }

  std::string safetensors() const {
    TestTensors renamed;
    for (const auto& [name, tensor] : tensors_) renamed[models::folder_weight_name(name, {})] = tensor;
    return safetensors_file(renamed);
  }

  Checkpoint folder(const std::string& changed = "") const {
    folder_.write("config.json", config(changed));
    folder_.write("model.safetensors", safetensors());
    return Checkpoint::open(folder_.path());
  }

  static void expect_refused(const Checkpoint& checkpoint, const std::string& cause) {
    EXPECT_THAT([&] { build_plan(checkpoint); }, fails_with(cause));
  }

  TempFolder folder_;
  TestTensors tensors_ = llama_tensors();
  std::map<std::string, std::string> settings_ = {
      {"general.architecture", gguf_text("llama")},
      {"llama.block_count", gguf_int(2)},
      {"llama.context_length", gguf_int(256)},
      {"llama.embedding_length", gguf_int(16)},
      {"llama.attention.head_count", gguf_int(2)},
      {"llama.attention.head_count_kv", gguf_int(1)},
      {"llama.attention.layer_norm_rms_epsilon", gguf_float(1e-5F)},
  };
};

TEST(FolderNames, AreGivenBackForMessages) {
  for (const auto& [folder, gguf] : std::map<std::string, std::string>{
           {"model.layers.12.mlp.down_proj.weight", "blk.12.ffn_down.weight"},
           {"model.layers.0.self_attn.k_proj.bias", "blk.0.attn_k.bias"},
           {"model.layers.1.mlp.experts.17.up_proj.weight", "blk.1.ffn_up.17.weight"},
           {"model.norm.weight", "output_norm.weight"},
           {"score.weight", "score.weight"},
           {"blk.", "blk."},
       }) {
    EXPECT_EQ(models::folder_weight_name(gguf, {}), folder);
  }
}

TEST_F(Models, FindAFoldersWeightsUnderAnyWrapper) {
  folder_.write("config.json", config(R"("tie_word_embeddings": true)"));
  folder_.write("model.safetensors", safetensors_file({{"lm_head.weight", filled({4, 2})},
                                                       {"layers.1.input_layernorm.weight", filled({2})},
                                                       {"language_model.model.norm.weight", filled({2})},
                                                       {"model.layers.0.self_attn.rotary_emb.inv_freq", filled({2})},
                                                       {"model.vision_tower.patch.weight", filled({2})},
                                                       {"mtp.fc.weight", filled({2})},
                                                       {"mtp.layers.0.self_attn.q_proj.weight", filled({2})}}));
  const auto [settings, tensors] =
      models::name_folder(Checkpoint::open(folder_.path()), {.layer_weights = {{"mtp.fc", "nextn.eh_proj"}}}, "llama");
  EXPECT_THAT(tensors,
              ElementsAre(Key("blk.1.attn_norm.weight"), Key("blk.2.attn_q.weight"), Key("blk.2.nextn.eh_proj.weight"),
                          Key("output_norm.weight"), Key("token_embd.weight")));
  EXPECT_EQ(settings.get<int>("llama.block_count"), 3);
  EXPECT_EQ(settings.get<int>("llama.nextn_predict_layers"), 1);
}

TEST_F(Models, NameSettingsAndWeightsAsTheFolderDoes) {
  expect_refused(folder(R"("hidden_size": "wide")"), "hidden_size in config.json is not a 32-bit integer");
  expect_refused(folder(R"("num_hidden_layers": null)"), "lacks the setting num_hidden_layers in config.json");
  tensors_.erase("output_norm.weight");
  expect_refused(folder(), "lacks the weight model.norm.weight");
}

TEST_F(Models, AreDescribed) {
  for (const ModelInfo& info : {describe(gguf()), describe(folder(R"("model_type": "mistral")"))}) {
    EXPECT_EQ(info.family, "llama");
    EXPECT_EQ(info.layers, 2);
    EXPECT_EQ(info.width, 16);
    EXPECT_EQ(info.trained_context, 256);
    EXPECT_EQ(info.parameters, 160 + 16 + 2 * (2 * 16 + 2 * 256 + 2 * 128 + 3 * 384));
  }
  EXPECT_EQ(describe(gguf()).name, "tiny");
  EXPECT_EQ(describe(folder(R"("rope_scaling": {"type": "yarn", "factor": 4})")).trained_context, 1024);
}

TEST_F(Models, TakeSixOpsALayerAndTieAnAbsentHead) {
  const Checkpoint tied = gguf();
  const Plan plan = build_plan(tied);
  EXPECT_EQ(plan.ops.size(), 1 + 2 * 6 + 3);
  EXPECT_EQ(ops_of<Linear>(plan).back().parts[0].weight.data, weight_of(tied, "token_embd.weight").data);
  expect_refused(folder(R"("tie_word_embeddings": false)"), "lacks the weight lm_head.weight");
  tensors_["output.weight"] = filled({kVocabulary, kWidth});
  EXPECT_EQ(ops_of<Linear>(build_plan(gguf())).back().parts[0].weight.name, "output.weight");
}

TEST_F(Models, PairRopeAsTheRowsAreStored) {
  EXPECT_EQ(rope_of(gguf()).pairing, Rope::Pairing::Adjacent);
  EXPECT_EQ(rope_of(folder()).pairing, Rope::Pairing::HalfSplit);
}

TEST_F(Models, ScaleRopeLinearly) {
  const std::vector<float> expected = {0.25, 0.025, 0.0025, 0.00025};
  expect_frequencies(rope_of(gguf({{"llama.rope.scaling.factor", gguf_float(4)}})), expected);
  expect_frequencies(rope_of(gguf({{"llama.rope.scale_linear", gguf_float(4)}})), expected);
  expect_frequencies(rope_of(folder(R"("rope_scaling": {"type": "linear", "factor": 4})")), expected);
  expect_frequencies(rope_of(folder(R"("rope_parameters": {"rope_type": "linear", "factor": 4})")), expected);
  expect_frequencies(rope_of(folder(R"("rope_scaling": null, "rope_parameters": {"rope_theta": 16, "factor": 4})")),
                     {1, 0.5, 0.25, 0.125});
  tensors_["rope_freqs.weight"] = filled({4}, 4);
  expect_frequencies(rope_of(gguf()), expected);
}

// The expected values are transformers'.
TEST_F(Models, ScaleRopeAsLlama3AndYarn) {
  expect_frequencies(rope_of(folder(R"("rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
                                        "high_freq_factor": 4, "original_max_position_embeddings": 128})")),
                     {1, 0.042751178, 0.00125, 0.00012500001});
  for (const Rope& rope : {rope_of(folder(R"("rope_scaling": {"type": "yarn", "factor": 4,
                                              "original_max_position_embeddings": 128})")),
                           rope_of(gguf({{"llama.rope.scaling.type", gguf_text("yarn")},
                                         {"llama.rope.scaling.factor", gguf_float(4)},
                                         {"llama.rope.scaling.original_context_length", gguf_int(128)}}))}) {
    expect_frequencies(rope, {1, 0.0625, 0.0024999999, 0.00025000001});
    EXPECT_FLOAT_EQ(rope.magnitude, 1.1386294F);
  }
}

TEST_F(Models, SlideWindowsWhereTransformersDoes) {
  const auto windows = [&](const std::string& type, const std::string& changed) {
    return windows_of(folder(fmt::format(R"("model_type": "{}", {})", type, changed)));
  };
  EXPECT_THAT(windows("mistral", R"("sliding_window": 8)"), ElementsAre(8, 8));
  EXPECT_THAT(windows("mistral", R"("sliding_window": null)"), ElementsAre(0, 0));
  EXPECT_THAT(windows("mistral", R"("use_cache": true)"), ElementsAre(4096, 4096));
  EXPECT_THAT(windows("llama", R"("sliding_window": 8)"), ElementsAre(0, 0));
  EXPECT_THAT(windows("qwen2", R"("sliding_window": 8, "max_window_layers": 1)"), ElementsAre(0, 0));
  EXPECT_THAT(windows("qwen2", R"("sliding_window": 8, "max_window_layers": 1, "use_sliding_window": true)"),
              ElementsAre(0, 8));
  EXPECT_THAT(windows("ministral", R"("sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"])"),
              ElementsAre(8, 0));
  EXPECT_THAT(windows_of(gguf({{"llama.attention.sliding_window", gguf_int(8)}})), ElementsAre(8, 8));
}

TEST_F(Models, GiveTheirGenerationDefaults) {
  EXPECT_EQ(generation_defaults(gguf()).temperature, std::nullopt);
  EXPECT_EQ(generation_defaults(gguf({{"general.sampling.min_p", gguf_float(0.25)}})).min_p, 0.25);
  folder_.write("generation_config.json",
                R"({"temperature": 0.5, "top_k": -1, "top_p": null, "repetition_penalty": 2, "eos_token_id": [7, 3]})");
  const GenerationDefaults defaults = generation_defaults(folder(R"("eos_token_id": 3)"));
  EXPECT_EQ(defaults.temperature, 0.5);
  EXPECT_EQ(defaults.top_k, 0);
  EXPECT_EQ(defaults.top_p, std::nullopt);
  EXPECT_EQ(defaults.repeat_penalty, 2);
  EXPECT_THAT(defaults.end_tokens, ElementsAre(3, 7));
  folder_.write("generation_config.json", R"({"temperature": 0.5, "do_sample": false})");
  EXPECT_EQ(generation_defaults(folder()).temperature, 0);
  folder_.write("generation_config.json", R"({"suppress_tokens": [9, 4]})");
  EXPECT_THAT(generation_defaults(folder()).suppressed_tokens, ElementsAre(4, 9));
}

TEST_F(Models, RefuseWhatTheyWouldOtherwiseIgnore) {
  expect_refused(gguf({{"general.architecture", gguf_text("mamba")}}), "unknown model family \"mamba\"");
  expect_refused(gguf({{"general.type", gguf_text("adapter")}}), "its type is adapter");
  expect_refused(gguf({{"prism.hadamard.block_size", gguf_int(1024)}}), "prism.hadamard.block_size");
  expect_refused(gguf({{"llama.logit_scale", gguf_float(8)}}), "llama.logit_scale is 8");
  expect_refused(gguf({{"llama.expert_count", gguf_int(8)}}), "mixture of experts");
  expect_refused(gguf({{"llama.attention.causal", gguf_bool(false)}}), "causal");
  expect_refused(folder(R"("hidden_act": "gelu")"), "hidden_act in config.json is \"gelu\"");
  expect_refused(folder(R"("rope_scaling": {"type": "dynamic", "factor": 2})"),
                 "rope_scaling.type in config.json is \"dynamic\"");
  expect_refused(folder(R"("rope_parameters": {"mrope_section": [1, 1, 2]})"), "rope_parameters.mrope_section");
  expect_refused(folder(R"("rope_parameters": {"full_attention": {"mrope_section": [1, 1, 2]}})"),
                 "full_attention.mrope_section");
  expect_refused(folder(R"("partial_rotary_factor": 0.5)"), "partial_rotary_factor");
  expect_refused(folder(R"("layer_types": ["full_attention", "linear_attention"])"), "layer_types");
  expect_refused(folder(R"("quantization_config": {"quant_method": "awq"})"), "quantization_config (awq)");
  expect_refused(folder(R"("num_hidden_layers": 1)"), "model.layers.1.");
  tensors_["blk.1.attn_q_norm.weight"] = filled({8});
  expect_refused(gguf(), "blk.1.attn_q_norm.weight, which sluice's llama does not use");
  tensors_.clear();
  expect_refused(gguf(), "has no weights");
}

TEST_F(Models, AcceptSettingsThatChangeNothing) {
  EXPECT_NO_THROW(build_plan(gguf({{"llama.expert_count", gguf_int(0)},
                                   {"llama.expert_used_count", gguf_int(0)},
                                   {"llama.vocab_size", gguf_int(9)},
                                   {"llama.rope.scaling.type", gguf_text("none")},
                                   {"llama.rope.scaling.finetuned", gguf_bool(true)},
                                   {"publisher.quantized_at", gguf_text("noon")}})));
  EXPECT_NO_THROW(build_plan(folder(R"("quantization_config": null, "head_dim": null, "pretraining_tp": 2)")));
}

TEST_F(Models, RefuseImpossibleSettings) {
  for (const char* key : {"num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "head_dim",
                          "num_key_value_heads", "vocab_size"}) {
    for (const char* value : {"0", "-1", "2147483647", "1e30", "1.5", "\"2\"", "[2]", "true"}) {
      expect_refused(folder(fmt::format(R"("{}": {})", key, value)), key);
    }
  }
  for (const char* key : {"rms_norm_eps", "rope_theta", "max_position_embeddings", "sliding_window"}) {
    expect_refused(folder(fmt::format(R"("{}": -1)", key)), key);
  }
  expect_refused(folder(R"("num_key_value_heads": 2)"), "k_proj.weight has 8 rows, which is not 2 heads of size 8");
  expect_refused(folder(R"("rope_scaling": {"type": "linear", "factor": -2})"), "rope_scaling.factor");
  expect_refused(folder(R"("model_type": "granite", "attention_multiplier": -1)"), "attention_multiplier");
  expect_refused(gguf({{"llama.rope.freq_base", gguf_float(NAN)}}), "not a finite number");
  expect_refused(gguf({{"llama.rope.dimension_count", gguf_int(7)}}), "cannot turn 7 elements");
  expect_refused(gguf({{"tokenizer.ggml.tokens", gguf_array(8, 11, std::string(88, 0))}}), "has 11 tokens");
  tensors_["output.weight"] = filled({kVocabulary + 1, kWidth});
  expect_refused(gguf(), "output.weight has 11 rows");
  tensors_["rope_freqs.weight"] = filled({4}, 0);
  expect_refused(gguf(), "a frequency of inf");
}

TEST_F(Models, SurviveRandomCorruption) {
  std::mt19937 random(1);
  const auto corrupted = [&](std::string bytes, size_t within, std::string_view alphabet) {
    for (auto changes = 1 + random() % 3; changes > 0; --changes) {
      bytes[random() % within] = alphabet.empty() ? static_cast<char>(random()) : alphabet[random() % alphabet.size()];
    }
    return bytes;
  };
  const GgufFile file{settings_, tensors_};
  const std::string whole = file.bytes();
  const size_t header_bytes = file.header().size();
  for (int trial = 0; trial < 4000; ++trial) {
    const std::string_view extremes("\x00\x01\x7f\x80\xff", trial % 2 == 0 ? 5 : 0);
    expect_plan_or_one_line(folder_.write("tiny.gguf", corrupted(whole, header_bytes, extremes)));
  }

  constexpr std::string_view kJson = "0123456789012345678901234567890123456789-.e[]{}\",: \n\xff";
  const std::string settings = config(R"("rope_scaling": {"type": "yarn", "factor": 4.0, "beta_fast": 32})");
  const std::string weights = safetensors();
  for (int trial = 0; trial < 2000; ++trial) {
    const bool in_config = trial % 2 == 0;
    folder_.write("config.json", in_config ? corrupted(settings, settings.size(), kJson) : settings);
    folder_.write("model.safetensors", in_config ? weights : corrupted(weights, weights.find("]}}"), kJson));
    expect_plan_or_one_line(folder_.path());
  }
}

}  // namespace
}  // namespace sluice::testing
