#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/formatting.h"
#include "text/jinja/printing.h"

namespace sluice::jinja {
namespace {

int64_t checked(Operator op, int64_t left, int64_t right) {
  int64_t result = 0;
  const bool overflow = op == Operator::Add        ? __builtin_add_overflow(left, right, &result)
                        : op == Operator::Subtract ? __builtin_sub_overflow(left, right, &result)
                                                   : __builtin_mul_overflow(left, right, &result);
  require(!overflow, "an integer needs more than 64 bits");
  return result;
}

int64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent == 0) return 1;
  const int64_t half = integer_power(base, exponent / 2);
  return checked(Operator::Multiply, checked(Operator::Multiply, half, half), exponent % 2 == 0 ? 1 : base);
}

// Python rounds quotients down, so a remainder has the divisor's sign.
int64_t integer_arithmetic(Operator op, int64_t left, int64_t right) {
  if (op == Operator::Power) return integer_power(left, right);
  if (op != Operator::FloorDivide && op != Operator::Modulo) return checked(op, left, right);
  if (right == -1) return op == Operator::Modulo ? 0 : checked(Operator::Subtract, 0, left);
  const bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
  return op == Operator::Modulo ? left % right + (rounded_up ? right : 0) : left / right - (rounded_up ? 1 : 0);
}

double float_arithmetic(Operator op, double left, double right) {
  switch (op) {
    case Operator::Add: return left + right;
    case Operator::Subtract: return left - right;
    case Operator::Multiply: return left * right;
    case Operator::Divide: return left / right;
    case Operator::Power: return std::pow(left, right);
    default: break;
  }
  double remainder = std::fmod(left, right);
  if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
  return op == Operator::Modulo ? std::copysign(remainder, right) : std::round((left - remainder) / right);
}

Value arithmetic(Operator op, const Value& left, const Value& right) {
  const double a = left.number();
  const double b = right.number();
  const bool divides = op == Operator::Divide || op == Operator::FloorDivide || op == Operator::Modulo;
  require(!divides || b != 0, "division by zero");
  if (left.is_float() || right.is_float() || op == Operator::Divide || (op == Operator::Power && b < 0)) {
    return float_arithmetic(op, a, b);
  }
  return integer_arithmetic(op, left.integer(), right.integer());
}

Value add(const Value& left, const Value& right) {
  if (left.is_markup() || right.is_markup()) {
    Text sum;
    for (const Value* part : {&left, &right}) sum.append(part->is_markup() ? part->text() : escape_html(part->text()));
    return Value::markup(std::move(sum));
  }
  if (left.is_string()) {
    Text sum = left.text();
    sum.append(right.text());
    return sum;
  }
  if (left.is_list()) {
    require_room(left.items().size() + right.items().size(), sizeof(Value));
    Items sum = left.items();
    sum.insert(sum.end(), right.items().begin(), right.items().end());
    return {std::move(sum), left.flavor()};
  }
  return arithmetic(Operator::Add, left, right);
}

Value multiply(const Value& left, const Value& right) {
  if (left.is_integer() && (right.is_string() || right.is_list())) return multiply(right, left);
  if (!left.is_string() && !left.is_list()) return arithmetic(Operator::Multiply, left, right);
  const size_t count = std::max<int64_t>(0, right.integer());
  if (left.is_string()) {
    Text product;
    product.append_repeated(left.text(), count);
    return product;
  }
  if (left.items().empty()) return left;
  require_room(count, left.items().size() * sizeof(Value));
  Items product;
  for (size_t i = 0; i < count; ++i) product.insert(product.end(), left.items().begin(), left.items().end());
  return {std::move(product), left.flavor()};
}

bool contains(const Value& container, const Value& item) {
  if (container.is_string()) return find_bytes(container.string(), item.string()) != Text::kEnd;
  if (container.is_dict()) return container.dict().find(item) != nullptr;
  const Value list = iterate(container);
  return std::find(list.items().begin(), list.items().end(), item) != list.items().end();
}

// Where each character starts, then the text's size.
std::vector<size_t> character_offsets(std::string_view bytes) {
  spend(bytes.size() / 4);
  require_room(bytes.size(), sizeof(size_t));
  std::vector<size_t> offsets;
  for (size_t at = 0; at < bytes.size(); at += character_at(bytes, at).size) offsets.push_back(at);
  offsets.push_back(bytes.size());
  return offsets;
}

Value own_attribute(const Value& value, std::string_view name) {
  if (value.object()) return value.object()->attribute(name);
  const Builtin method = find_method(value, name);
  return method ? bind(method, value) : Value();
}

// The indices that a slice visits.
struct Stride {
  int64_t first = 0;
  int64_t step = 1;
  int64_t count = 0;

  Stride(int64_t size, const Value& start, const Value& stop, const Value& stride) {
    if (!stride.is_none()) step = std::clamp(stride.integer(), -size - 1, size + 1);
    require(step != 0, "a slice's step cannot be zero");
    const int64_t lowest = step > 0 ? 0 : -1;
    const int64_t highest = lowest + size;
    const auto resolve = [&](const Value& bound, int64_t fallback) {
      if (bound.is_none()) return fallback;
      return std::clamp(bound.integer() + (bound.integer() < 0 ? size : 0), lowest, highest);
    };
    first = resolve(start, step > 0 ? lowest : highest);
    const int64_t distance = resolve(stop, step > 0 ? highest : lowest) - first;
    count = std::max<int64_t>(0, (distance + step + (step > 0 ? -1 : 1)) / step);
  }

  size_t operator[](int64_t i) const { return first + i * step; }
};

}  // namespace

Value apply(Operator op, const Value& left, const Value& right) {
  switch (op) {
    case Operator::Add: return add(left, right);
    case Operator::Multiply: return multiply(left, right);
    case Operator::Modulo: return left.is_string() ? percent_format(left.text(), right) : arithmetic(op, left, right);
    case Operator::Concatenate: {
      Text text = to_text(left);
      append_str(text, right);
      return text;
    }
    case Operator::Equal: return left == right;
    case Operator::NotEqual: return left != right;
    case Operator::Less: return less(left, right);
    case Operator::LessEqual: return less(left, right) || left == right;
    case Operator::Greater: return less(right, left);
    case Operator::GreaterEqual: return less(right, left) || left == right;
    case Operator::In: return contains(right, left);
    case Operator::NotIn: return !contains(right, left);
    default: return arithmetic(op, left, right);
  }
}

bool less(const Value& left, const Value& right) {
  spend();
  if (left.is_string()) {
    spend(std::min(left.text().size(), right.text().size()) / 128);
    return left.string() < right.string();
  }
  if (left.is_list()) {
    const auto [a, b] =
        std::mismatch(left.items().begin(), left.items().end(), right.items().begin(), right.items().end());
    return b != right.items().end() && (a == left.items().end() || less(*a, *b));
  }
  if (left.is_integer() && right.is_integer()) return left.integer() < right.integer();
  return left.number() < right.number();
}

int64_t truncate(double number) {
  require(std::abs(number) < 0x1p63, "{} is not a 64-bit integer", number);
  return static_cast<int64_t>(number);
}

size_t length(const Value& value) {
  if (value.is_string()) return count_characters(value.string());
  if (value.is_dict()) return value.dict().size();
  return iterate(value).items().size();
}

Value iterate(const Value& value) {
  if (value.is_list()) return value;
  Items items;
  if (value.is_dict()) {
    for (const Dict::Entry& entry : value.dict()) items.push_back(entry.first);
  } else if (value.is_string()) {
    const std::vector<size_t> offsets = character_offsets(value.string());
    for (size_t i = 0; i + 1 < offsets.size(); ++i) items.emplace_back(value.text().slice(offsets[i], offsets[i + 1]));
  } else if (!value.is_undefined()) {
    value.fail_expecting("a list, dictionary or string");
  }
  return items;
}

Value get_attribute(const Value& value, std::string_view name) {
  if (value.is_undefined()) value.fail_expecting("a value with attributes");
  if (Value attribute = own_attribute(value, name); !attribute.is_undefined()) return attribute;
  const Value* item = value.is_dict() ? value.dict().find_name(name) : nullptr;
  return item ? *item : Undefined{name};
}

Value get_item(const Value& value, const Value& key) {
  if (value.is_undefined()) value.fail_expecting("a value with items");
  if (const Value* item = value.is_dict() ? value.dict().find(key) : nullptr) return *item;
  if (key.is_string()) return own_attribute(value, key.string());
  if (!key.is_integer() || !(value.is_list() || value.is_string())) return {};
  const auto size = static_cast<int64_t>(length(value));
  const int64_t index = key.integer() + (key.integer() < 0 ? size : 0);
  if (index < 0 || index >= size) return {};
  return value.is_list() ? value.items()[index] : slice(value, index, index + 1, None{});
}

Value slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (value.is_string()) {
    const std::vector<size_t> offsets = character_offsets(value.string());
    const Stride stride(std::ssize(offsets) - 1, start, stop, step);
    if (stride.step == 1) return value.text().slice(offsets[stride[0]], offsets[stride[stride.count]]);
    Text text;
    for (int64_t i = 0; i < stride.count; ++i) text.append(value.text(), offsets[stride[i]], offsets[stride[i] + 1]);
    return text;
  }
  const Stride stride(std::ssize(value.items()), start, stop, step);
  Items items;
  for (int64_t i = 0; i < stride.count; ++i) items.push_back(value.items()[stride[i]]);
  return {std::move(items), value.flavor()};
}

}  // namespace sluice::jinja
