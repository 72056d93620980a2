#include "setup/option_table.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <numeric>
#include <set>
#include <utility>

#include "base/strings.h"

namespace sluice {
namespace {

bool contains(const std::vector<std::string>& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

std::string with_dashes(std::string_view flag) {
  std::string result(flag);
  if (result.starts_with("--")) std::ranges::replace(result, '_', '-');
  return result;
}

// Not so a negative number.
bool looks_like_flag(std::string_view word) { return word.size() > 1 && word[0] == '-' && !is_ascii_digit(word[1]); }

// Insertions, deletions, changes and swaps of neighbours each count one.
size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::vector<size_t>> cost(from.size() + 1, std::vector<size_t>(to.size() + 1));
  std::iota(cost[0].begin(), cost[0].end(), 0);
  for (size_t i = 1; i <= from.size(); ++i) {
    cost[i][0] = i;
    for (size_t j = 1; j <= to.size(); ++j) {
      const size_t change = from[i - 1] == to[j - 1] ? 0 : 1;
      cost[i][j] = std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1, cost[i - 1][j - 1] + change});
      const bool swapped = i > 1 && j > 1 && from[i - 1] == to[j - 2] && from[i - 2] == to[j - 1];
      if (swapped) cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
    }
  }
  return cost.back().back();
}

void check_range(const Option& option, const OptionValue& value) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (option.least == -kInfinity && option.most == kInfinity) return;
  const auto number = value.as<double>();
  if (number >= option.least && number <= option.most) return;
  if (option.most == kInfinity) fail("{} must be {} or more, not {}", value.name, option.least, value.text);
  fail("{} must be from {} to {}, not {}", value.name, option.least, option.most, value.text);
}

std::string join_problems(const std::vector<std::string>& problems) {
  if (problems.size() == 1) return problems.front();
  std::string text = fmt::format("{} options cannot be used:", problems.size());
  for (size_t index = 0; index < problems.size(); ++index) text += fmt::format(" ({}) {}", index + 1, problems[index]);
  return text;
}

}  // namespace

std::string likeliest_name(std::string_view typed, const std::vector<std::string>& names) {
  const size_t letters = typed.size() - std::min(typed.find_first_not_of("-/"), typed.size());
  size_t least = std::min<size_t>(letters / 4, 2) + 2;  // a longer word may be further off
  std::string best;
  for (const std::string& name : names) {
    if (typed.size() > name.size() + least) continue;
    const bool shortened = letters >= 3 && name.starts_with(typed);
    const size_t distance = shortened ? 1 : edit_distance(typed, name);
    if (distance >= least || distance >= letters) continue;
    least = distance;
    best = name;
  }
  return best;
}

Option& Option::variable(std::string name) {
  variable_name = std::move(name);
  return *this;
}

Option& Option::key(std::string name) {
  other_key = std::move(name);
  return *this;
}

Option& Option::excludes(std::string flag) {
  rival = std::move(flag);
  return *this;
}

Option& Option::offers(std::string_view values) {
  completions = split_list(values, '|');
  return *this;
}

Option& Option::at_least(double value) {
  least = value;
  return *this;
}

Option& Option::at_most(double value) {
  most = value;
  return *this;
}

Option& Option::required() {
  is_required = true;
  return *this;
}

bool Option::has_flag(std::string_view flag) const { return contains(names, flag) || contains(negations, flag); }

Option& OptionTable::add_row(std::string_view names, std::string placeholder, OptionReader read, std::string help) {
  Option& row = rows_.emplace_back(Option{
      .placeholder = std::move(placeholder), .heading = heading_, .help = std::move(help), .read = std::move(read)});
  for (const std::string& name : split_list(names, ',')) {
    if (name.starts_with('!')) {
      row.negations.push_back(name.substr(1));
    } else {
      row.names.push_back(name);
    }
  }
  const std::string_view values = row.placeholder;
  if (values.find('|') != std::string_view::npos)
    row.offers(values.starts_with('[') ? values.substr(1, values.size() - 2) : values);
  return row;
}

const Option* OptionTable::find_flag(std::string_view flag) const {
  const std::string spelled = with_dashes(flag);
  const auto found = std::ranges::find_if(rows_, [&](const Option& row) { return row.has_flag(spelled); });
  return found == rows_.end() ? nullptr : &*found;
}

const Option* OptionTable::find_key(const std::string& key) const {
  for (const char* dashes : {"--", "-"}) {
    if (const Option* option = find_flag(dashes + key)) return option;
  }
  const auto found =
      std::ranges::find_if(rows_, [&](const Option& row) { return row.other_key == key || row.variable_name == key; });
  return found == rows_.end() || key.empty() ? nullptr : &*found;
}

void OptionTable::take_variables(std::string_view prefix) {
  constexpr std::string_view kLlama = "LLAMA_ARG_";
  ++source_;
  for (const Option& row : rows_) {
    const std::string& name = row.variable_name;
    if (name.empty() || !name.starts_with(prefix)) continue;
    const char* text = std::getenv(name.c_str());
    if (text != nullptr && (*text != '\0' || !row.placeholder.empty())) give(row, {name, text});
    if (row.negations.empty() || !name.starts_with(kLlama)) continue;
    const std::string negation = fmt::format("{}NO_{}", kLlama, name.substr(kLlama.size()));
    if (std::getenv(negation.c_str()) != nullptr) give(row, {negation, "off"});  // whatever it holds, as in llama.cpp
  }
}

void OptionTable::take_settings(std::span<const KeyValue> settings) {
  int section = -1;
  for (const KeyValue& setting : settings) {
    if (std::exchange(section, setting.section) != setting.section) ++source_;
    const std::string long_flag = with_dashes("--" + setting.key);
    const Option* option = find_key(setting.key);
    if (option == nullptr && setting.key.starts_with("--")) {
      note_misuse(fmt::format("write the key {} without its leading dashes", setting.key));
    } else if (option == nullptr) {
      note_unknown(setting.key, long_flag);
    } else if (setting.stands_alone && !option->placeholder.empty() && !option->placeholder.starts_with('[')) {
      note_misuse(fmt::format("{} needs a value: {}", setting.key, option->placeholder));
    } else if (contains(option->negations, long_flag) || contains(option->negations, "-" + setting.key)) {
      give(*option, {option->negations.front(), setting.value}, true);
    } else {
      give(*option, {option->names.front(), setting.value});
    }
  }
}

void OptionTable::take_words(std::span<const std::string> words) {
  ++source_;
  while (!words.empty()) {
    if (looks_like_flag(words.front())) {
      words = words.subspan(take_flag(words));
    } else {
      take_positional(words.front());
      words = words.subspan(1);
    }
  }
}

// Returns how many words the flag and its value take. A value is never taken for a flag.
size_t OptionTable::take_flag(std::span<const std::string> words) {
  const std::string& word = words.front();
  const size_t equals = word.find('=');
  const std::string flag = with_dashes(word.substr(0, equals));
  const bool value_follows = words.size() > 1 && !looks_like_flag(words[1]);

  const Option* option = find_flag(flag);
  if (option == nullptr) {
    const Option* brief = word.size() > 2 && is_ascii_digit(word[2]) ? find_flag(word.substr(0, 2)) : nullptr;
    if (brief != nullptr && !brief->placeholder.empty()) {  // as in -c512
      give(*brief, {word.substr(0, 2), word.substr(2)});
      return 1;
    }
    note_unknown(flag, flag);
    return equals == std::string::npos && value_follows ? 2 : 1;
  }

  const bool negated = contains(option->negations, flag);
  if (equals != std::string::npos) {
    give(*option, {flag, word.substr(equals + 1)}, negated);
    return 1;
  }
  if (option->placeholder.empty() || (option->placeholder.starts_with('[') && !value_follows)) {
    give(*option, {flag, "on"}, negated);
    return 1;
  }
  if (words.size() == 1) {
    note_misuse(fmt::format("{} needs a value: {}", flag, option->placeholder));
    return 1;
  }
  give(*option, {flag, words[1]});
  size_t taken = 2;
  const bool takes_more = option->placeholder == "LIST";
  while (takes_more && taken < words.size() && !looks_like_flag(words[taken])) give(*option, {flag, words[taken++]});
  return taken;
}

void OptionTable::take_positional(const std::string& word) {
  const auto row = std::ranges::find_if(rows_, &Option::is_positional);
  if (row == rows_.end() || is_given(row->names.front())) return note_misuse(fmt::format("'{}' follows no flag", word));
  give(*row, {row->names.front(), word});
}

void OptionTable::give(const Option& option, OptionValue value, bool negated) {
  if (const std::optional<bool> on = value.truth(); negated && on) value.text = *on ? "off" : "on";
  const auto are_rivals = [&](const Given& earlier) {
    return earlier.option->has_flag(option.rival) || option.has_flag(earlier.option->rival);
  };
  std::erase_if(given_, [&](const Given& earlier) {
    return earlier.source != source_ && (earlier.option == &option || are_rivals(earlier));
  });
  if (const auto rival = std::ranges::find_if(given_, are_rivals); rival != given_.end()) {
    note_misuse(fmt::format("{} and {} exclude each other", rival->value.name, value.name));
  }
  given_.push_back({&option, std::move(value), source_});
}

void OptionTable::note_unknown(std::string_view given, std::string_view flag) {
  std::vector<std::string> names;
  for (const Option& row : rows_) {
    names.insert(names.end(), row.names.begin(), row.names.end());
    names.insert(names.end(), row.negations.begin(), row.negations.end());
  }
  std::string likeliest = likeliest_name(flag, names);
  if (!given.starts_with('-')) {  // a key, which is answered in its own spelling
    likeliest.erase(0, likeliest.find_first_not_of('-'));
    if (given.find('-') == std::string_view::npos) std::ranges::replace(likeliest, '-', '_');
  }
  const std::string hint = likeliest.empty() ? "" : fmt::format(" (did you mean {}?)", likeliest);
  note_misuse(fmt::format("there is no option {}{}", given, hint));
}

void OptionTable::note_misuse(std::string problem) {
  problems_.push_back(std::move(problem));
  misused_ = true;
}

bool OptionTable::is_given(std::string_view flag) const {
  return std::ranges::any_of(given_, [&](const Given& given) { return given.option->has_flag(flag); });
}

std::vector<std::string> OptionTable::files_besides(std::string_view flag) const {
  std::vector<std::string> files;
  for (const Given& given : given_) {
    if (given.option->placeholder == "FILE" && !given.option->has_flag(flag)) files.push_back(given.value.text);
  }
  return files;
}

void OptionTable::apply() {
  std::set<const Option*> seen;
  for (Given& given : given_) {
    given.value.repeats = !seen.insert(given.option).second;
    try {
      given.option->read(given.value);
      check_range(*given.option, given.value);
    } catch (const UsageError& error) {
      note_misuse(error.what());
    } catch (const Error& error) {
      problems_.emplace_back(error.what());
    }
  }
  for (const Option& row : rows_) {
    if (row.is_required && !seen.contains(&row)) note_misuse(fmt::format("{} is required", row.names.back()));
  }
  if (misused_) throw UsageError(join_problems(problems_));
  if (!problems_.empty()) throw Error(join_problems(problems_));
}

}  // namespace sluice
