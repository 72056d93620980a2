#include "cli/line_editor.h"

#include <histedit.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "base/error.h"
#include "base/os/process.h"
#include "cli/console.h"

namespace sluice::cli {
namespace {

constexpr int kHistoryLines = 1000;

std::FILE* screen() { return os::is_terminal(stdout) ? stdout : stderr; }

// While this is on, the terminal marks where pasted text begins and ends.
void mark_pastes(bool on) {
  const char* terminal = std::getenv("TERM");
  if (!os::is_terminal(screen()) || terminal == nullptr || std::strcmp(terminal, "dumb") == 0) return;
  std::fputs(on ? "\x1b[?2004h" : "\x1b[?2004l", screen());
  std::fflush(screen());
}

// Inserts a paste whole, so that its line ends do not each send a message.
unsigned char insert_paste(EditLine* editor, int /*key*/) {
  constexpr std::wstring_view kEnd = L"\x1b[201~";
  std::wstring text;
  for (wchar_t next = 0; !text.ends_with(kEnd); text += next == L'\r' ? L'\n' : next) {
    if (el_wgetc(editor, &next) != 1) return CC_ERROR;
  }
  text.resize(text.size() - kEnd.size());
  el_winsertstr(editor, text.c_str());
  return CC_REFRESH;
}

}  // namespace

LineEditor::LineEditor() {
  os::use_utf8_characters();  // in the plain C locale, which containers have, libedit drops all but ASCII
  editor_ = el_init("sluice", stdin, screen(), stderr);
  history_ = history_init();
  require(editor_ != nullptr && history_ != nullptr, "cannot set up the terminal for editing");
  HistEvent event;
  history(history_, &event, H_SETSIZE, kHistoryLines);
  el_set(editor_, EL_HIST, history, history_);
  el_set(editor_, EL_EDITOR, "emacs");
  el_set(editor_, EL_SIGNAL, 1);  // restores the terminal before a signal takes effect
  el_set(editor_, EL_CLIENTDATA, this);
  el_set(editor_, EL_PROMPT, prompt_of);
  el_set(editor_, EL_ADDFN, "insert-paste", "Insert pasted text", insert_paste);
  el_set(editor_, EL_BIND, "\\e[200~", "insert-paste", nullptr);
  // A Ctrl-D typed during a reply arrives as a NUL, which would cut the next message short.
  el_set(editor_, EL_BIND, "^@", "ed-ignore", nullptr);
  el_source(editor_, nullptr);  // the user's .editrc
}

LineEditor::~LineEditor() {
  el_end(editor_);
  history_end(history_);
}

const char* LineEditor::prompt_of(editline* editor) {
  void* self = nullptr;
  el_get(editor, EL_CLIENTDATA, &self);
  return static_cast<LineEditor*>(self)->continuing_ ? ". " : "> ";
}

std::optional<std::string> LineEditor::read_message() {
  std::string message;
  for (continuing_ = false;; continuing_ = true) {
    int count = 0;
    mark_pastes(true);
    errno = 0;
    const char* typed = el_gets(editor_, &count);
    const bool interrupted = errno == EINTR;
    mark_pastes(false);
    if (typed == nullptr) {
      write_aside("\n");
      return interrupted ? std::optional<std::string>("") : std::nullopt;
    }
    std::string line = typed;
    if (line.ends_with('\n')) line.pop_back();
    HistEvent event;
    if (!line.empty()) history(history_, &event, H_ENTER, line.c_str());
    message += line;
    if (!line.ends_with('\\')) return message;
    message.back() = '\n';
  }
}

}  // namespace sluice::cli
