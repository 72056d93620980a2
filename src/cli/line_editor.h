#pragma once

#include <optional>
#include <string>

struct editline;
struct history;

namespace sluice::cli {

// Reads messages at a terminal, with editing and a history that is kept between chats. From its construction on,
// what is typed or pasted waits whole for the next read.
class LineEditor {
 public:
  LineEditor();
  LineEditor(const LineEditor&) = delete;
  LineEditor& operator=(const LineEditor&) = delete;
  ~LineEditor();

  // A paste may hold many lines, and a line that ends in a backslash goes on in the next.
  // Empty if a signal interrupts it; none at the end of input.
  std::optional<std::string> read_message();

 private:
  void remember(const std::string& line);
  static unsigned char insert_paste(editline* editor, int key);
  static const char* prompt_of(editline* editor);

  editline* editor_;
  struct history* history_;
  std::string history_file_;  // empty: none is kept
  bool continuing_ = false;
  bool pasted_backslash_ = false;  // which does not continue the line
};

}  // namespace sluice::cli
