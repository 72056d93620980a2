#include "cli/terminal_chat.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "base/strings.h"
#include "cli/console.h"
#include "cli/input.h"

namespace sluice::cli {
namespace {

constexpr std::string_view kHelp = R"(/read FILE   Put a text file before your next message
/image FILE  The same for a JPEG, PNG or WebP
/regen       Replace the last reply with another
/clear       Start a new conversation
/exit        Leave, as Ctrl-D does
Ctrl-C stops a reply. \ at a line's end continues the message. Begin with // to send a message that begins with /.
)";

// As a user types or drops it: it may be in quotes or have a shell's backslashes, and may begin with ~/.
std::string path_from(std::string_view typed) {
  const bool quoted = typed.size() >= 2 && typed.front() == typed.back() && (typed[0] == '"' || typed[0] == '\'');
  if (quoted) typed = typed.substr(1, typed.size() - 2);
  std::string path;
  for (size_t at = 0; at < typed.size(); ++at) {
    if (!quoted && typed[at] == '\\' && at + 1 < typed.size()) ++at;
    path += typed[at];
  }
  const char* home = std::getenv("HOME");
  return path.starts_with("~/") && home != nullptr ? home + path.substr(1) : path;
}

class TerminalChat {
 public:
  TerminalChat(Engine& engine, Dialogue& dialogue, const ChatMessage& begun)
      : engine_(engine), dialogue_(dialogue), files_(begun) {}

  // Returns whether the chat goes on.
  bool take(const std::string& typed) {
    const std::string_view text = trim_spaces(typed);
    if (text.empty()) return true;
    const bool is_one_line = text.find('\n') == std::string_view::npos;
    const std::string_view word = is_one_line ? text.substr(0, text.find_first_of(" \t")) : "";
    // Not so a path such as /usr/bin, or code that begins with a comment.
    const bool is_command = word.starts_with('/') && word.find_first_of("/*", 1) == std::string_view::npos;
    if (is_command) return obey(word, trim_spaces(text.substr(word.size())));
    const bool escaped = word.starts_with("//") && word.size() > 2 && word[2] != '/';
    send(escaped ? std::string(text.substr(1)) : typed);
    return true;
  }

 private:
  bool obey(std::string_view command, std::string_view argument) {
    const std::vector<std::string> known = {"/help", "/read", "/image", "/regen", "/clear", "/exit", "/quit"};
    if (command == "/" || command == "/?") command = "/help";
    if (std::ranges::find(known, command) == known.end()) {
      const std::string likeliest = likeliest_name(command, known);
      fail("there is no command {}{}; /help lists them, and /{} sends it as text", command,
           likeliest.empty() ? "" : fmt::format(" (did you mean {}?)", likeliest), command);
    }
    require(argument.empty() || command == "/read" || command == "/image", "{} takes nothing after it", command);
    if (command == "/help") write_aside(kHelp);
    if (command == "/read") read(path_from(argument));
    if (command == "/image") show(path_from(argument));
    if (command == "/regen") dialogue_.replace_last_reply(stream_reply(engine_, dialogue_.last_turn_again()));
    if (command == "/clear") {
      dialogue_.clear();
      files_ = {};
    }
    return command != "/exit" && command != "/quit";
  }

  void read(const std::string& path) {
    require(!path.empty(), "/read takes the name of a file");
    const std::string text = read_text({.file = path});
    ChatMessage files = files_;
    files.content += fmt::format("{}:\n{}{}\n", path, text, text.ends_with('\n') ? "" : "\n");
    attach(files, path, text.size());
  }

  void show(const std::string& path) {
    require(!path.empty(), "/image takes the name of a file");
    ChatMessage files = files_;
    files.images.push_back({files.content.size(), read_image(path).file});
    attach(files, path, files.images.back().file->bytes.size());
  }

  void attach(const ChatMessage& files, const std::string& path, size_t bytes) {
    dialogue_.turn_for(files);  // a file that does not fit is refused now, and not with every later message
    files_ = files;
    write_aside(fmt::format("{} ({} bytes) will go with your next message\n", as_shown_on(stderr, path), bytes));
  }

  void send(const std::string& text) {
    ChatMessage message = files_;
    message.content += text;
    dialogue_.record(message, stream_reply(engine_, dialogue_.turn_for(message)));
    files_ = {};
  }

  Engine& engine_;
  Dialogue& dialogue_;
  ChatMessage files_;  // that have been read and not yet sent
};

}  // namespace

void chat_at_terminal(LineEditor& editor, Engine& engine, Dialogue& dialogue, const ChatMessage& begun) {
  write_aside("Ctrl-C stops a reply and Ctrl-D leaves. /help lists the commands.\n");
  TerminalChat chat(engine, dialogue, begun);
  while (const std::optional<std::string> typed = editor.read_message()) {
    try {
      if (!chat.take(*typed)) return;
    } catch (const PromptTooLong& error) {
      print_error(fmt::format("{}, or start again with /clear", error.what()));
    } catch (const Error& error) {
      if (engine.failure()) throw;
      print_error(error.what());
    }
  }
}

}  // namespace sluice::cli
