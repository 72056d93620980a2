#pragma once

#include <string>
#include <vector>

#include "server/defined_tools.h"
#include "server/field.h"
#include "server/warnings.h"
#include "text/chat/conversation.h"

namespace sluice::server {

// A tool as its client knows it.
struct ToolName {
  std::string name;
  std::string space;  // its namespace, if any
  ToolKind kind = ToolKind::Function;
};

// The tools of a request to any of the chat APIs. Templates know only a flat list of functions, so a tool in a
// namespace is shown under its bare name unless that is taken, and a free-form tool as a function of one string.
class Toolbox {
 public:
  static constexpr size_t kMaxTools = 2048;

  explicit Toolbox(Warnings& warnings) : warnings_(warnings) {}

  void add_all(const Field& tools, const std::string& space = {});
  void add(const Field& tool, const std::string& space = {});
  void remove(const Field& reference);
  void clear() { entries_.clear(); }

  void offer(const Field& tool_choice, Conversation& conversation) const;

  // What the model is to call it.
  std::string shown_name(const std::string& name, const std::string& space) const;
  // The reverse. A name that the model has made up is passed on, for the client to correct.
  ToolName find(const std::string& shown) const;

 private:
  struct Entry {
    ToolName known;
    Tool shown;
  };

  void add_namespace(const Field& space);
  void add_defined(const Field& tool, const DefinedTool& defined);
  void insert(ToolName known, Tool shown);
  void leave_out(const std::string& type);
  std::string chosen_name(const Field& choice) const;

  Warnings& warnings_;
  std::vector<Entry> entries_;
};

// Between a free-form tool's text and the arguments of the function that stands for it.
std::string free_form_arguments(const std::string& input);
std::string free_form_input(const std::string& arguments);

}  // namespace sluice::server
