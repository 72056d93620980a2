#include "cli/line_editor.h"

#include <histedit.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/os/file.h"
#include "base/os/process.h"
#include "base/os/signals.h"
#include "cli/console.h"
#include "text/stream/utf8_repairer.h"

namespace sluice::cli {
namespace {

constexpr int kHistoryLines = 1000;

std::FILE* screen() { return os::is_terminal(stdout) ? stdout : stderr; }

// Empty if the user wants none, or has no place for one.
std::string history_file() {
  if (const char* named = std::getenv("SLUICE_HISTORY")) return named;
  const char* state = std::getenv("XDG_STATE_HOME");
  const char* home = std::getenv("HOME");
  if ((state == nullptr || *state == '\0') && home == nullptr) return "";
  const std::string folder =
      (state != nullptr && *state != '\0' ? state : std::string(home) + "/.local/state") + "/sluice";
  return os::make_private_folders(folder) ? folder + "/history" : "";
}

// None if the file cannot be written, which is no reason to stop a chat.
std::optional<os::File> locked(const std::string& path) {
  try {
    os::File file(path, os::File::Mode::UpdatePrivate);
    file.lock();
    return file;
  } catch (const Error&) {
    return std::nullopt;
  }
}

// What tells the terminal to mark where pasted text begins and ends, or to stop that. Empty if it cannot.
const char* paste_code(bool on) {
  const char* terminal = std::getenv("TERM");
  if (!os::is_terminal(screen()) || terminal == nullptr || std::strcmp(terminal, "dumb") == 0) return "";
  return on ? "\x1b[?2004h" : "\x1b[?2004l";
}

void mark_pastes(bool on) {
  std::fputs(paste_code(on), screen());
  std::fflush(screen());
}

LineEditor& owner_of(EditLine* editor) {
  void* owner = nullptr;
  el_get(editor, EL_CLIENTDATA, &owner);
  return *static_cast<LineEditor*>(owner);
}

// Ctrl-D. libedit's own would leave the EINTR of an earlier resize, and so pass for Ctrl-C.
unsigned char delete_or_leave(EditLine* editor, int /*key*/) {
  const LineInfoW* line = el_wline(editor);
  errno = 0;
  if (line->buffer == line->lastchar) return CC_EOF;
  if (line->cursor == line->lastchar) return CC_ERROR;
  el_cursor(editor, 1);
  el_deletestr(editor, 1);
  return CC_REFRESH;
}

}  // namespace

// Inserts a paste whole, so that its line ends do not each send a message.
unsigned char LineEditor::insert_paste(EditLine* editor, int /*key*/) {
  constexpr std::string_view kEnd = "\x1b[201~";
  std::string text;
  // As bytes, since libedit would drop those that are not UTF-8. Those, and a NUL, become U+FFFD.
  for (int next = 0, last = 0; !text.ends_with(kEnd); last = next) {
    next = std::fgetc(stdin);
    // After a resize the paste goes on, and after Ctrl-C it does not.
    if (next == EOF && errno == EINTR && os::await_standard_input(std::chrono::seconds(1))) next = std::fgetc(stdin);
    if (next == EOF) return CC_ERROR;
    // libedit has the terminal swap the two, so a pasted CRLF comes as LF and CR.
    if (next != '\r' || last != '\n') text += static_cast<char>(next == '\r' ? '\n' : next);
  }
  text.resize(text.size() - kEnd.size());
  std::ranges::replace(text, '\0', '\xff');
  owner_of(editor).pasted_backslash_ = text.ends_with('\\');
  el_insertstr(editor, repair_utf8(text).c_str());
  return CC_REFRESH;
}

LineEditor::LineEditor() : history_file_(history_file()) {
  os::use_utf8_characters();                // in the plain C locale, which containers have, libedit drops all but ASCII
  std::setvbuf(stdin, nullptr, _IONBF, 0);  // so that reading a paste takes none of the keys after it
  os::restore_terminal_if_stopped(screen(), paste_code(false));
  editor_ = el_init("sluice", stdin, screen(), stderr);
  history_ = history_init();
  require(editor_ != nullptr && history_ != nullptr, "cannot set up the terminal for editing");
  HistEvent event;
  history(history_, &event, H_SETSIZE, kHistoryLines);
  history(history_, &event, H_SETUNIQUE, 1);
  history(history_, &event, H_LOAD, history_file_.c_str());
  el_set(editor_, EL_HIST, history, history_);
  el_set(editor_, EL_EDITOR, "emacs");
  el_set(editor_, EL_SIGNAL, 1);  // restores the terminal before a signal takes effect
  el_set(editor_, EL_CLIENTDATA, this);
  el_set(editor_, EL_PROMPT, prompt_of);
  el_set(editor_, EL_ADDFN, "insert-paste", "Insert pasted text", insert_paste);
  el_set(editor_, EL_BIND, "\\e[200~", "insert-paste", nullptr);
  el_set(editor_, EL_ADDFN, "delete-or-leave", "Delete a character, or end the input", delete_or_leave);
  el_set(editor_, EL_BIND, "^D", "delete-or-leave", nullptr);
  // What is typed or pasted between two reads waits as it is. The terminal's own editing would cut it at 4,095 bytes.
  el_set(editor_, EL_SETTY, "-x", "-icanon", "-echo", "+inlcr", nullptr);
  // A NUL would cut the message short.
  el_set(editor_, EL_BIND, "^@", "ed-ignore", nullptr);
  // Ctrl or Alt with an arrow, as terminals send them; and Home, End and Delete.
  for (const auto& [keys, action] : {std::pair{"\\e[1;5D", "ed-prev-word"},
                                     {"\\e[1;3D", "ed-prev-word"},
                                     {"\\eOd", "ed-prev-word"},
                                     {"\\e[1;5C", "em-next-word"},
                                     {"\\e[1;3C", "em-next-word"},
                                     {"\\eOc", "em-next-word"},
                                     {"\\e[1~", "ed-move-to-beg"},
                                     {"\\e[4~", "ed-move-to-end"},
                                     {"\\e[3~", "ed-delete-next-char"},
                                     {"^I", "ed-insert"},
                                     {"^W", "ed-delete-prev-word"},
                                     {"^R", "em-inc-search-prev"}}) {
    el_set(editor_, EL_BIND, keys, action, nullptr);
  }
  el_source(editor_, nullptr);  // the user's .editrc
  mark_pastes(true);
}

LineEditor::~LineEditor() {
  mark_pastes(false);
  el_end(editor_);
  history_end(history_);
}

const char* LineEditor::prompt_of(editline* editor) {
  mark_pastes(true);  // again, since the prompt is drawn anew after Ctrl-Z, when the shell has turned this off
  return owner_of(editor).continuing_ ? ". " : "> ";
}

// The file is read again first, since another chat may have added to it.
void LineEditor::remember(const std::string& line) {
  if (line.empty()) return;
  HistEvent event;
  history(history_, &event, H_ENTER, line.c_str());
  const std::optional<os::File> file = locked(history_file_);
  if (!file) return;
  History* kept = history_init();
  history(kept, &event, H_SETSIZE, kHistoryLines);
  history(kept, &event, H_SETUNIQUE, 1);
  // A file that is no history is not overwritten.
  const bool is_ours = file->size() == 0 || history(kept, &event, H_LOAD, history_file_.c_str()) >= 0;
  history(kept, &event, H_ENTER, line.c_str());
  if (is_ours) history(kept, &event, H_SAVE, history_file_.c_str());
  history_end(kept);
}

std::optional<std::string> LineEditor::read_message() {
  std::string message;
  for (continuing_ = false;; continuing_ = true) {
    int count = 0;
    pasted_backslash_ = false;
    errno = 0;
    const char* typed = el_gets(editor_, &count);
    if (typed == nullptr) {
      const bool interrupted = errno == EINTR;
      remember(message);
      write_aside("\n");
      return interrupted ? std::optional<std::string>("") : std::nullopt;
    }
    std::string_view line = typed;
    if (line.ends_with('\n')) line.remove_suffix(1);
    message += line;
    if (!line.ends_with('\\') || pasted_backslash_) break;
    message.back() = '\n';
  }
  remember(message);
  return message;
}

}  // namespace sluice::cli
