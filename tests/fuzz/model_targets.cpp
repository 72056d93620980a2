// The files of a model.

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "checkpoint/checkpoint.h"
#include "fuzz/targets.h"
#include "models/registry.h"
#include "text/chat/codec.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice::fuzz {
namespace {

// Zeros stand for the weights, so that mutations all fall in the header.
constexpr size_t kPaddedBytes = 16 << 20;

void write(const char* path, std::string_view bytes, bool padded = false) {
  std::filesystem::remove(path);
  std::ofstream(path, std::ios::binary) << bytes;
  if (padded) std::filesystem::resize_file(path, kPaddedBytes);
}

// What follows a zero byte goes to the second file.
void write_pair(const char* first, const char* second, std::string_view input) {
  const size_t zero = input.find('\0');
  write(first, input.substr(0, zero));
  write(second, zero == std::string_view::npos ? "{}" : input.substr(zero + 1));
}

void use_weights(const Checkpoint& checkpoint) {
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (!tensor.format) continue;
    const volatile std::byte* bytes = tensor.data;
    [[maybe_unused]] const std::byte last = bytes[stored_bytes(*tensor.format, tensor.rows * tensor.columns) - 1];
  }
  attempt([&] { generation_defaults(checkpoint); });
  attempt([&] { describe(checkpoint); });
  attempt([&] { build_plan(checkpoint); });
}

void use_tokenizer(const Checkpoint& checkpoint) {
  attempt([&] { find_chat_templates(checkpoint); });
  const Tokenizer tokenizer(checkpoint);
  const std::vector<Token> tokens = tokenizer.encode("<|im_start|> It's 1234 naïve  words, <s>e\u0301\r\n\xff🌊");
  for (const Token token : tokens) promise(token >= 0 && token < tokenizer.size(), "ids are in the vocabulary");
  tokenizer.decode(tokens);
}

}  // namespace

void open_gguf(std::string_view input) {
  write("input.gguf", input, input.ends_with('+'));
  const Checkpoint checkpoint = Checkpoint::open("input.gguf");
  use_weights(checkpoint);
  use_tokenizer(checkpoint);
}

// A whole file, or a header alone.
void open_safetensors(std::string_view input) {
  const bool is_header = input.starts_with('{');
  const uint64_t size = input.size();
  const std::string start(reinterpret_cast<const char*>(&size), is_header ? sizeof size : 0);
  write("folder/model.safetensors", start + std::string(input), is_header);
  use_weights(Checkpoint::open("folder"));
}

// Zero bytes part the files.
void open_config(std::string_view input) {
  std::filesystem::create_directories("folder/1_Pooling");
  for (const char* name :
       {"folder/config.json", "folder/generation_config.json", "folder/modules.json", "folder/1_Pooling/config.json",
        "folder/sentence_bert_config.json", "folder/config_sentence_transformers.json"}) {
    const std::string_view part = input.substr(0, input.find('\0'));
    write(name, part.empty() ? "{}" : part);
    input.remove_prefix(std::min(input.size(), part.size() + 1));
  }
  use_weights(Checkpoint::open("folder"));
}

void open_tokenizer(std::string_view input) {
  const char* const name = input.starts_with('{') ? "vocabulary/tokenizer.json" : "vocabulary/tiktoken.model";
  std::filesystem::remove("vocabulary/tokenizer.json");
  write("vocabulary/config.json", R"({"model_type": "llama"})");
  write_pair(name, "vocabulary/tokenizer_config.json", input);
  use_tokenizer(Checkpoint::open("vocabulary"));
}

}  // namespace sluice::fuzz
