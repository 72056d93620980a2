#pragma once

// The one table of options. A row gives an option's names, what it sets and its help; flags, variables, presets, the
// C API, Python, --help and the shells' completions all read the rows.
//
//   OptionTable table;
//   table.add("-c,--ctx-size", "N", sizing.context, "Context tokens").at_least(0).variable("LLAMA_ARG_CTX_SIZE");
//   table.take_variables("LLAMA_");
//   table.take_words(words);
//   table.apply();

#include <deque>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "setup/option_value.h"

namespace sluice {

// An option by its key, which is a flag without its leading dashes, a variable's name or Option::other_key.
struct KeyValue {
  std::string key;
  std::string value;
  bool stands_alone = false;  // the key came without a value, which turns a switch on
  int section = 0;            // of a file of presets; each is a source of its own
};

struct Option {
  std::vector<std::string> names;      // flags, or the one name without a dash of a positional argument
  std::vector<std::string> negations;  // flags that turn a switch off
  std::string placeholder;             // empty for a switch; in brackets if the value may be left out
  std::string heading;
  std::string help;  // empty: the option is not shown
  OptionReader read;

  std::string variable_name;
  std::string other_key;
  std::string rival;
  std::vector<std::string> completions;
  double least = -std::numeric_limits<double>::infinity();
  double most = std::numeric_limits<double>::infinity();
  bool is_required = false;

  Option& variable(std::string name);
  // Its name in the C API's struct and in Python, where that is not a flag's.
  Option& key(std::string name);
  // The two cannot both be set.
  Option& excludes(std::string flag);
  // Values for the shell to offer. Those of a placeholder such as "on|off" need not be given.
  Option& offers(std::string_view values);
  Option& at_least(double value);
  Option& at_most(double value);
  Option& required();

  bool is_positional() const { return !names.front().starts_with('-'); }
  bool has_flag(std::string_view flag) const;
};

class OptionTable {
 public:
  // Under which later rows are shown.
  void heading(std::string text) { heading_ = std::move(text); }

  // `names` are separated by commas, and one that begins with ! turns a switch off. `target` is a variable that
  // OptionValue can store into, which must outlive the table, or else an OptionReader.
  template <class Target>
  Option& add(std::string_view names, std::string placeholder, Target&& target, std::string help) {
    OptionReader read;
    if constexpr (std::is_invocable_v<Target, const OptionValue&>) {
      read = std::forward<Target>(target);
    } else {
      read = [&target](const OptionValue& value) { value.store(target); };
    }
    return add_row(names, std::move(placeholder), std::move(read), std::move(help));
  }
  void add(Option row) { rows_.push_back(std::move(row)); }

  const std::deque<Option>& rows() const { return rows_; }
  // Null if there is none. Underscores in a long flag count as dashes.
  const Option* find_flag(std::string_view flag) const;
  // The same for a KeyValue's key.
  const Option* find_key(const std::string& key) const;

  // Each call is one source. Its values replace those that earlier sources gave to the same option, or to its rival.
  void take_variables(std::string_view prefix);
  void take_settings(std::span<const KeyValue> settings);
  void take_words(std::span<const std::string> words);

  bool is_given(std::string_view flag) const;
  // What was given as a FILE to options other than `flag`.
  std::vector<std::string> files_besides(std::string_view flag) const;

  // Sets the targets. Fails with one message that names every problem: a UsageError if any of them is one.
  void apply();

 private:
  struct Given {
    const Option* option;
    OptionValue value;
    int source;
  };

  Option& add_row(std::string_view names, std::string placeholder, OptionReader read, std::string help);
  size_t take_flag(std::span<const std::string> words);
  void take_positional(const std::string& word);
  void give(const Option& option, OptionValue value, bool negated = false);
  void note_unknown(std::string_view given, std::string_view flag);
  void note_misuse(std::string problem);

  std::deque<Option> rows_;
  std::string heading_;
  std::vector<Given> given_;
  int source_ = 0;
  std::vector<std::string> problems_;
  bool misused_ = false;
};

// The one of `names` that `typed` is most likely a slip for, or nothing.
std::string likeliest_name(std::string_view typed, const std::vector<std::string>& names);

}  // namespace sluice
