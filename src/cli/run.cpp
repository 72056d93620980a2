#include <atomic>
#include <chrono>
#include <optional>

#include "base/log.h"
#include "base/os/process.h"
#include "base/os/signals.h"
#include "cli/commands.h"
#include "cli/input.h"
#include "cli/loading.h"
#include "cli/terminal_chat.h"

namespace sluice::cli {
namespace {

// What is piped in follows a prompt from -p or -f.
std::string read_prompt(const RunArguments& arguments) {
  std::string prompt = read_text(arguments.prompt);
  if ((!arguments.prompt.text && !arguments.prompt.file) || os::is_terminal(stdin)) return prompt;
  if (!os::await_standard_input(std::chrono::seconds(1))) {
    log::info("waiting for standard input, which will follow the prompt; < /dev/null sends none");
  }
  const std::string piped = read_text({});
  const bool apart = !prompt.empty() && !piped.empty() && !arguments.raw;
  return prompt + (apart ? "\n\n" : "") + piped;
}

}  // namespace

void execute(const RunArguments& arguments) {
  const bool interactive = !arguments.prompt.text && !arguments.prompt.file && os::is_terminal(stdin);
  ChatMessage prompt{.content = interactive ? "" : read_prompt(arguments)};
  for (const std::string& path : arguments.images) prompt.images.push_back(read_image(path));
  require(interactive || arguments.raw || !prompt.content.empty() || !prompt.images.empty(),
          "the prompt is empty; give one with -p, -f or standard input");
  std::optional<LineEditor> editor;
  if (interactive) editor.emplace();  // for what is pasted while the model loads
  const auto model = open_model(arguments.model.source, model_options(arguments.model));
  model->require_generation();
  Dialogue dialogue(arguments, *model);
  Turn turn =
      interactive && prompt.images.empty() ? Turn{} : dialogue.turn_for(prompt);  // fails before the weights are read

  const auto engine = model->start();
  const std::atomic<bool>& interrupted = os::catch_interrupts();
  if (editor) return chat_at_terminal(*editor, *engine, dialogue, prompt);
  stream_reply(*engine, std::move(turn));
  if (interrupted) os::exit_interrupted();
}

}  // namespace sluice::cli
