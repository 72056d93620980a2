// Tests, global functions, and the methods of lists and dictionaries.

#include "text/jinja/builtins.h"

#include <algorithm>
#include <array>
#include <ctime>

#include "base/error.h"
#include "base/os/process.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace sluice::jinja {
namespace {

constexpr size_t kMaxRange = 100'000;  // as in Jinja's sandbox

template <Operator op>
Value compares(const Value& value, const Arguments& arguments) {
  return apply(op, value, arguments.get(0, "other"));
}

template <bool (Value::*predicate)() const>
Value holds(const Value& value, const Arguments& /*arguments*/) {
  return (value.*predicate)();
}

bool is_long(const Value& value) { return dynamic_cast<LongInteger*>(value.object()) != nullptr; }

bool is_iterable(const Value& value) {
  return value.is_list() || value.is_dict() || value.is_string() || value.is_undefined();
}

Value is_sequence(const Value& value, const Arguments& /*arguments*/) {
  return value.is_list() ? value.flavor() == Flavor::List || value.flavor() == Flavor::Tuple : is_iterable(value);
}

Value is_same(const Value& value, const Arguments& arguments) {
  const Value other = arguments.get(0, "other");
  if (value.is_list() && other.is_list()) return &value.items() == &other.items();
  if (value.is_dict() && other.is_dict()) return &value.dict() == &other.dict();
  return value.type_name() == other.type_name() && value == other;
}

Value range(const Value& /*self*/, const Arguments& arguments) {
  const bool has_start = arguments.positional.size() > 1;
  const int64_t stop = arguments.get(has_start ? 1 : 0, "stop").integer();
  const int64_t step = arguments.get(2, "step", 1).integer();
  require(step != 0, "a range's step cannot be zero");
  Items items;
  for (int64_t at = has_start ? arguments.positional[0].integer() : 0; step > 0 ? at < stop : at > stop;) {
    require(items.size() < kMaxRange, "a range has more than the limit of {} items", kMaxRange);
    items.emplace_back(at);
    if (__builtin_add_overflow(at, step, &at)) break;
  }
  return items;
}

Value strftime_now(const Value& /*self*/, const Arguments& arguments) {
  const Value format = arguments.get(0, "format");
  const std::tm local = os::local_time(std::time(nullptr));
  std::array<char, 1024> buffer{};
  spend(buffer.size() / 16 + format.text().size() / 16);
  const size_t size = std::strftime(buffer.data(), buffer.size(), std::string(format.string()).c_str(), &local);
  return Text({buffer.data(), size}, format.text().input_ranges().empty() ? Origin::Template : Origin::Input);
}

Value raise_exception(const Value& /*self*/, const Arguments& arguments) {
  std::string message(to_text(arguments.get(0, "message")).view().substr(0, 1000));
  std::replace(message.begin(), message.end(), '\n', ' ');
  throw Error(message);
}

class Joiner : public Object {
 public:
  explicit Joiner(const Value& separator) : separator_(separator.text()) {}
  std::string_view type_name() const override { return "joiner"; }
  bool callable() const override { return true; }
  Value call(const Arguments& /*arguments*/) override { return std::exchange(used_, true) ? separator_ : Text(); }

 private:
  Text separator_;
  bool used_ = false;
};

template <class Pick>
Value dict_view(const Value& self, Pick pick) {
  Items items;
  for (const Dict::Entry& entry : self.dict()) items.push_back(pick(entry));
  return {std::move(items), Flavor::View};
}

Value dict_items(const Value& self, const Arguments& /*arguments*/) {
  return dict_view(self, [](const Dict::Entry& entry) { return Value({entry.first, entry.second}, Flavor::Tuple); });
}

Value dict_get(const Value& self, const Arguments& arguments) {
  const Value* value = self.dict().find(arguments.get(0, "key"));
  return value ? *value : arguments.get(1, "default", None{});
}

Value list_index(const Value& self, const Arguments& arguments) {
  const auto found = std::find(self.items().begin(), self.items().end(), arguments.get(0, "value"));
  require(found != self.items().end(), "the value is not in the list");
  return found - self.items().begin();
}

Value list_count(const Value& self, const Arguments& arguments) {
  return std::count(self.items().begin(), self.items().end(), arguments.get(0, "value"));
}

Value copy(const Value& self, const Arguments& /*arguments*/) { return self; }

}  // namespace

Builtin find_in(const BuiltinTable& table, std::string_view name) {
  const auto found = table.find(name);
  return found == table.end() ? nullptr : found->second;
}

Builtin find_test(std::string_view name) {
  using V = const Value&;
  using A = const Arguments&;
  static const BuiltinTable tests = {
      {"undefined", holds<&Value::is_undefined>},
      {"defined", [](V value, A) -> Value { return !value.is_undefined(); }},
      {"none", holds<&Value::is_none>},
      {"boolean", holds<&Value::is_bool>},
      {"true", [](V value, A) -> Value { return value.is_bool() && value.truthy(); }},
      {"false", [](V value, A) -> Value { return value.is_bool() && !value.truthy(); }},
      {"integer", [](V value, A) -> Value { return (value.is_integer() && !value.is_bool()) || is_long(value); }},
      {"float", holds<&Value::is_float>},
      {"number", [](V value, A) -> Value { return value.is_number() || is_long(value); }},
      {"string", holds<&Value::is_string>},
      {"escaped", holds<&Value::is_markup>},
      {"mapping", holds<&Value::is_dict>},
      {"sequence", is_sequence},
      {"iterable", [](V value, A) -> Value { return is_iterable(value); }},
      {"callable",
       [](V value, A) -> Value { return value.object() ? value.object()->callable() : value.is_undefined(); }},
      {"lower", [](V value, A) { return call_method("islower", to_text(value)); }},
      {"upper", [](V value, A) { return call_method("isupper", to_text(value)); }},
      {"odd", [](V value, A) -> Value { return apply(Operator::Modulo, value, 2) == 1; }},
      {"even", [](V value, A) -> Value { return apply(Operator::Modulo, value, 2) == 0; }},
      {"divisibleby", [](V value, A args) -> Value { return apply(Operator::Modulo, value, args.get(0, "num")) == 0; }},
      {"filter", [](V value, A) -> Value { return find_filter(value.string()) != nullptr; }},
      {"test", [](V value, A) -> Value { return find_test(value.string()) != nullptr; }},
      {"sameas", is_same},
      {"in", compares<Operator::In>},
      {"==", compares<Operator::Equal>},
      {"eq", compares<Operator::Equal>},
      {"equalto", compares<Operator::Equal>},
      {"!=", compares<Operator::NotEqual>},
      {"ne", compares<Operator::NotEqual>},
      {"<", compares<Operator::Less>},
      {"lt", compares<Operator::Less>},
      {"lessthan", compares<Operator::Less>},
      {"<=", compares<Operator::LessEqual>},
      {"le", compares<Operator::LessEqual>},
      {">", compares<Operator::Greater>},
      {"gt", compares<Operator::Greater>},
      {"greaterthan", compares<Operator::Greater>},
      {">=", compares<Operator::GreaterEqual>},
      {"ge", compares<Operator::GreaterEqual>},
  };
  return find_in(tests, name);
}

Builtin find_method(const Value& self, std::string_view name) {
  using V = const Value&;
  using A = const Arguments&;
  static const BuiltinTable dict_methods = {
      {"items", dict_items},
      {"keys", [](V dict, A) { return dict_view(dict, [](const Dict::Entry& entry) { return entry.first; }); }},
      {"values", [](V dict, A) { return dict_view(dict, [](const Dict::Entry& entry) { return entry.second; }); }},
      {"get", dict_get},
      {"copy", copy},
  };
  static const BuiltinTable list_methods = {{"index", list_index}, {"count", list_count}, {"copy", copy}};
  if (self.is_dict()) return find_in(dict_methods, name);
  if (self.is_list()) return find_in(list_methods, name);
  return self.is_string() ? find_string_method(name) : nullptr;
}

Builtin find_global(std::string_view name) {
  using V = const Value&;
  using A = const Arguments&;
  static const BuiltinTable globals = {
      {"range", range},
      {"dict", [](V, A args) -> Value { return make_dict(args); }},
      {"joiner", [](V, A args) -> Value { return {std::make_shared<Joiner>(args.get(0, "sep", ", "))}; }},
      {"strftime_now", strftime_now},
      {"raise_exception", raise_exception},
  };
  return find_in(globals, name);
}

Value call_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
  const Builtin filter = find_filter(name);
  require(filter, "there is no filter named '{}'", name);
  spend(2);
  return filter(subject, arguments);
}

bool call_test(std::string_view name, const Value& subject, const Arguments& arguments) {
  const Builtin test = find_test(name);
  require(test, "there is no test named '{}'", name);
  spend(2);
  return test(subject, arguments).truthy();
}

Value call_method(std::string_view name, const Value& self, const Arguments& arguments) {
  const Builtin method = find_method(self, name);
  require(method, "a {} has no method named '{}'", self.type_name(), name);
  return method(self, arguments);
}

Dict make_dict(const Arguments& arguments) {
  Dict dict;
  const Value source = arguments.get(0, {});
  if (source.is_dict()) {
    dict = source.dict();
  } else {
    const Value pairs = iterate(source);
    for (const Value& pair : pairs.items()) dict.set(get_item(pair, 0), get_item(pair, 1));
  }
  for (const auto& [key, value] : arguments.named) dict.set(key, value);
  return dict;
}

}  // namespace sluice::jinja
