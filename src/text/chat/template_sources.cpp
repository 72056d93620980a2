// Where chat templates come from.

#include "base/error.h"
#include "base/saved_text.h"
#include "base/utf8.h"
#include "checkpoint/checkpoint.h"
#include "text/chat/characters.h"
#include "text/chat/codec.h"
#include "text/chat/tools.h"
#include "text/jinja/template.h"

namespace sluice {
namespace {

// Its "chat_template" is one source, or a list of {"name", "template"}.
ChatTemplates from_json(std::string_view json, const std::filesystem::path& path) {
  const jinja::Value config = parse_object(json, jinja::Origin::Template, path.string());
  const jinja::Value entry = config.dict().get("chat_template");
  if (entry.is_string()) return {std::string(entry.string())};
  ChatTemplates templates;
  if (!entry.is_list()) return templates;
  for (const jinja::Value& named : entry.items()) {
    require(named.is_dict() && named.dict().get("template").is_string(),
            "an entry of chat_template in the model's configuration has no template");
    const jinja::Value name = named.dict().get("name");
    if (name == "default") templates.chat = named.dict().get("template").string();
    if (name == "tool_use") templates.tool_use = named.dict().get("template").string();
  }
  return templates;
}

ChatTemplates from_config(const Checkpoint& checkpoint, std::string_view name) {
  return from_json(checkpoint.side_file(name).value_or("{}"), checkpoint.path() / name);
}

// An editor's older encoding would garble the template's tags, and with them every prompt.
std::string checked_source(std::string source, const std::filesystem::path& path) {
  const size_t valid = valid_utf8_prefix(source);
  require(valid == source.size(), "the chat template {} is not UTF-8 at byte {}; save it as UTF-8", path.string(),
          valid);
  return source;
}

std::string folder_source(const Checkpoint& checkpoint, std::string_view name) {
  return checked_source(checkpoint.side_file(name).value_or(""), checkpoint.path() / name);
}

}  // namespace

ChatTemplates find_chat_templates(const Checkpoint& checkpoint) {
  if (!checkpoint.is_folder()) {
    return {checkpoint.settings().get<std::string>("tokenizer.chat_template", ""),
            checkpoint.settings().get<std::string>("tokenizer.chat_template.tool_use", "")};
  }
  if (std::string source = folder_source(checkpoint, "chat_template.jinja"); !source.empty()) {
    return {std::move(source), folder_source(checkpoint, "additional_chat_templates/tool_use.jinja")};
  }
  ChatTemplates templates = from_config(checkpoint, "tokenizer_config.json");
  return templates.chat.empty() && templates.tool_use.empty() ? from_config(checkpoint, "chat_template.json")
                                                              : templates;
}

ChatTemplates read_chat_template_file(const std::filesystem::path& path) {
  constexpr size_t kMaxJsonBytes = 32 << 20;  // tokenizer_config.json also lists added tokens
  const bool is_json = path.extension() == ".json";
  const size_t most = is_json ? kMaxJsonBytes : jinja::kMaxSourceBytes;
  const std::string source = checked_source(read_saved_text(path, "chat template", most), path);
  require(!source.empty(), "the chat template {} is empty", path.string());
  ChatTemplates templates = is_json ? from_json(source, path) : ChatTemplates{source};
  // As a model card's sketch with {prompt}, or one of Ollama's.
  require(contains(templates.chat + templates.tool_use, "messages"),
          "{} is no Jinja chat template: it never reads `messages`, so the model would see none", path.string());
  return templates;
}

}  // namespace sluice
