// Renders by walking the tree.

#include "text/jinja/template.h"

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"
#include "text/jinja/syntax.h"

namespace sluice::jinja {
namespace {

// A macro's call, a loop's turn and a block each have their own variables, and cannot assign to those outside.
struct Scope {
  std::shared_ptr<Scope> outer;
  std::vector<std::pair<std::string_view, Value>> variables;
  bool captured = false;  // by a macro or a recursive loop
  bool was_read = false;  // one of its variables
  Charge charge;

  Value* find(std::string_view name) {
    spend(variables.size() / 8);
    for (auto& variable : variables) {
      if (variable.first == name) return &variable.second;
    }
    return nullptr;
  }

  void set(std::string_view name, Value value) {
    if (Value* old = find(name)) {
      *old = std::move(value);
    } else {
      variables.emplace_back(name, std::move(value));
      charge.set(sizeof(Scope) + variables.size() * sizeof(variables[0]));
    }
  }
};
using ScopePointer = std::shared_ptr<Scope>;

ScopePointer scope_inside(const ScopePointer& outer) { return std::make_shared<Scope>(Scope{outer}); }

using Callback = std::function<Value(const Arguments&)>;

class Function : public Object {
 public:
  explicit Function(Callback body) : body_(std::move(body)) {}
  std::string_view type_name() const override { return "function"; }
  bool callable() const override { return true; }
  Value call(const Arguments& arguments) override { return body_(arguments); }

 private:
  Callback body_;
};

struct Namespace : Object {
  std::string_view type_name() const override { return "namespace"; }
  Value attribute(std::string_view name) override { return attributes.get(name); }

  Dict attributes;
};

struct Loop : Object {
  std::string_view type_name() const override { return "loop"; }
  bool callable() const override { return static_cast<bool>(recurse); }
  Value call(const Arguments& arguments) override { return recurse(arguments); }
  int nesting() const override { return items.nesting(); }

  Value attribute(std::string_view name) override {
    const size_t size = items.items().size();
    if (name == "index0") return index;
    if (name == "index") return index + 1;
    if (name == "first") return index == 0;
    if (name == "last") return index + 1 == size;
    if (name == "length") return size;
    if (name == "revindex") return size - index;
    if (name == "revindex0") return size - index - 1;
    if (name == "depth") return depth + 1;
    if (name == "depth0") return depth;
    if (name == "previtem" && index > 0) return items.items()[index - 1];
    if (name == "nextitem" && index + 1 < size) return items.items()[index + 1];
    if (name == "cycle") return bind(cycle, index);
    return {};
  }

  static Value cycle(const Value& index, const Arguments& arguments) {
    require(!arguments.positional.empty(), "there is nothing to cycle through");
    return arguments.positional[index.integer() % arguments.positional.size()];
  }

  Value items;
  size_t index = 0;
  int depth = 0;
  Callback recurse;
};

class Renderer {
 public:
  Renderer(const Dict& variables, const Limits& limits) : variables_(variables), max_depth_(limits.depth) {}
  Renderer(const Renderer&) = delete;
  Renderer& operator=(const Renderer&) = delete;

  // Only namespaces and captured scopes can be part of a cycle, or of a chain too long to free by recursion.
  ~Renderer() {
    for (const auto& space : namespaces_) space->attributes = {};
    for (const ScopePointer& scope : captured_) scope->variables.clear();
  }

  int line() const { return line_; }

  Text render(const Block& block, const ScopePointer& scope) {
    Text out;
    run(block, scope, out);
    return out;
  }

 private:
  enum class Flow { Next, Break, Continue };

  // One level of recursion. An error abandons the render, and leaves the line at which it happened.
  template <class Body>
  auto descend(int line, Body body) {
    line_ = line;
    spend();
    require(++depth_ <= max_depth_, "it recurses beyond the limit of {} levels", max_depth_);
    auto result = body();
    --depth_;
    return result;
  }

  Flow run(const Block& block, const ScopePointer& scope, Text& out) {
    for (const Statement& statement : block) {
      const Flow flow = descend(statement.line, [&] { return run(statement, scope, out); });
      if (flow != Flow::Next) return flow;
    }
    return Flow::Next;
  }

  Flow run(const Statement& statement, const ScopePointer& scope, Text& out) {
    using Kind = Statement::Kind;
    switch (statement.kind) {
      case Kind::Output: append_str(out, value_of(statement, scope)); break;
      case Kind::Set: assign(statement.target, value_of(statement, scope), scope); break;
      case Kind::If:
        for (const Statement& branch : statement.body) {
          if (evaluate(branch.value, scope).truthy()) return run(branch.body, scope, out);
        }
        return run(statement.otherwise, scope, out);
      case Kind::For: return loop(statement, evaluate(statement.value, scope), 0, scope, out);
      case Kind::Scope: {
        const ScopePointer inner = scope_inside(scope);
        for (const Expression& parameter : statement.parameters) inner->set(parameter.name, evaluate(parameter, scope));
        return run(statement.body, inner, out);
      }
      case Kind::Macro: scope->set(statement.target.name, macro(statement, scope)); break;
      case Kind::Call: append_str(out, call(statement.value, scope, macro(statement, scope))); break;
      case Kind::Break: return Flow::Break;
      case Kind::Continue: return Flow::Continue;
      case Kind::Branch: break;
    }
    return Flow::Next;
  }

  Value value_of(const Statement& statement, const ScopePointer& scope) {
    if (statement.body.empty()) return evaluate(statement.value, scope);
    const ScopePointer inner = scope_inside(scope);
    inner->set(kBodyName, render(statement.body, inner));
    return evaluate(statement.value, inner);
  }

  void assign(const Expression& target, Value value, const ScopePointer& scope) {
    if (target.kind == Expression::Kind::Variable) return scope->set(target.name, std::move(value));
    if (target.kind == Expression::Kind::Attribute) {
      const Value owner = evaluate(target.operands[0], scope);
      auto* space = dynamic_cast<Namespace*>(owner.object());
      if (!space) owner.fail_expecting("a namespace");
      ++effects_;
      return space->attributes.set(target.value, std::move(value));
    }
    const Value parts = iterate(value);
    require(parts.items().size() == target.operands.size(), "cannot unpack {} values into {} names",
            parts.items().size(), target.operands.size());
    for (size_t i = 0; i < target.operands.size(); ++i) assign(target.operands[i], parts.items()[i], scope);
  }

  Value items_to_visit(const Statement& statement, const Value& iterable, const ScopePointer& scope) {
    Value all = iterate(iterable);
    if (!statement.condition) return all;
    const ScopePointer inner = scope_inside(scope);
    Items kept;
    for (const Value& item : all.items()) {
      assign(statement.target, item, inner);
      if (evaluate(*statement.condition, inner).truthy()) kept.push_back(item);
    }
    return kept;
  }

  Flow loop(const Statement& statement, const Value& iterable, int depth, const ScopePointer& scope, Text& out) {
    const auto state = std::make_shared<Loop>();
    state->items = items_to_visit(statement, iterable, scope);
    state->depth = depth;
    if (statement.recursive) {
      capture(scope);
      state->recurse = [this, &statement, depth, scope](const Arguments& arguments) {
        Text text;
        loop(statement, arguments.get(0, "iterable"), depth + 1, scope, text);
        return text;
      };
    }
    const Items& items = state->items.items();
    const ScopePointer inner = scope_inside(scope);
    if (items.empty()) return run(statement.otherwise, inner, out);
    for (size_t i = 0; i < items.size(); ++i) {
      state->index = i;
      const std::pair before(effects_, out.size());
      inner->variables.clear();
      inner->was_read = false;
      inner->set("loop", {state});
      assign(statement.target, items[i], inner);
      if (run(statement.body, inner, out) == Flow::Break) break;
      // Templates search the messages, for each message, with a flag in place of `break`. A turn that neither looked
      // at its item nor changed anything is the same as all that follow it.
      const bool saw_item = inner->was_read || statement.target.kind != Expression::Kind::Variable;
      const bool turn_is_shared = inner->captured || state.use_count() > 2;
      if (!saw_item && !turn_is_shared && before == std::pair(effects_, out.size())) break;
    }
    return Flow::Next;
  }

  void capture(ScopePointer scope) {
    for (; scope && !scope->captured; scope = scope->outer) {
      scope->captured = true;
      captured_.push_back(scope);
    }
  }

  Value macro(const Statement& definition, const ScopePointer& scope) {
    capture(scope);
    return {std::make_shared<Function>([this, &definition, scope](const Arguments& arguments) {
      const ScopePointer inner = scope_inside(scope);
      bind_parameters(definition.parameters, arguments, inner);
      return render(definition.body, inner);
    })};
  }

  void bind_parameters(const std::vector<Expression>& parameters, const Arguments& arguments,
                       const ScopePointer& scope) {
    const auto used = static_cast<ptrdiff_t>(std::min(parameters.size(), arguments.positional.size()));
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Value* given =
          i < arguments.positional.size() ? &arguments.positional[i] : arguments.named.find_name(parameters[i].name);
      scope->set(parameters[i].name, given ? *given : evaluate(parameters[i], scope));
    }
    Dict extra;
    for (const auto& [name, value] : arguments.named) {
      if (name.string() == "caller") {
        scope->set("caller", value);
      } else if (!scope->find(name.string())) {
        extra.set(name, value);
      }
    }
    if (!scope->find("kwargs")) scope->set("kwargs", std::move(extra));
    if (!scope->find("varargs")) {
      scope->set("varargs", {Items(arguments.positional.begin() + used, arguments.positional.end()), Flavor::Tuple});
    }
  }

  Value look_up(std::string_view name, const ScopePointer& innermost) {
    for (Scope* scope = innermost.get(); scope; scope = scope->outer.get()) {
      if (const Value* value = scope->find(name)) {
        scope->was_read = true;
        return *value;
      }
    }
    if (const Value* value = variables_.find_name(name)) return *value;
    if (const Builtin global = find_global(name)) return bind(global);
    if (name != "namespace") return Undefined{name};
    return {std::make_shared<Function>([this](const Arguments& arguments) -> Value {
      namespaces_.push_back(std::make_shared<Namespace>());
      namespaces_.back()->attributes = make_dict(arguments);
      return {namespaces_.back()};
    })};
  }

  Value evaluate(const Expression& expression, const ScopePointer& scope) {
    return descend(expression.line, [&] { return compute(expression, scope); });
  }

  Value compute(const Expression& expression, const ScopePointer& scope) {
    using Kind = Expression::Kind;
    const auto operand = [&](size_t i) { return evaluate(expression.operands[i], scope); };
    switch (expression.kind) {
      case Kind::Literal: return expression.value;
      case Kind::Variable: return look_up(expression.name, scope);
      case Kind::Body: {
        const Value* text = scope->find(kBodyName);
        return text ? *text : "";
      }
      case Kind::List:
      case Kind::Tuple:
      case Kind::Dict: return collection(expression, scope);
      case Kind::Call: return call(expression, scope);
      case Kind::Comparison: return comparison(expression, scope);
      default: break;
    }
    Value first = operand(0);
    switch (expression.kind) {
      case Kind::Attribute: return get_attribute(first, expression.name);
      case Kind::Item: return get_item(first, operand(1));
      case Kind::Slice: return slice(first, operand(1), operand(2), operand(3));
      case Kind::Filter: return call_filter(expression.name, first, arguments_of(expression, scope));
      case Kind::Test: return call_test(expression.name, first, arguments_of(expression, scope));
      case Kind::Not: return !first.truthy();
      case Kind::And: return first.truthy() ? operand(1) : first;
      case Kind::Or: return first.truthy() ? first : operand(1);
      case Kind::Binary: return apply(expression.op, first, operand(1));
      case Kind::Conditional: return operand(first.truthy() ? 1 : 2);
      default: return first;  // an argument's value
    }
  }

  Value collection(const Expression& expression, const ScopePointer& scope) {
    Items items;
    for (const Expression& operand : expression.operands) items.push_back(evaluate(operand, scope));
    if (expression.kind != Expression::Kind::Dict) {
      return {std::move(items), expression.kind == Expression::Kind::Tuple ? Flavor::Tuple : Flavor::List};
    }
    Dict dict;
    for (size_t i = 0; i < items.size(); i += 2) dict.set(items[i], items[i + 1]);
    return dict;
  }

  bool comparison(const Expression& expression, const ScopePointer& scope) {
    Value left = evaluate(expression.operands[0], scope);
    for (size_t i = 0; i < expression.comparisons.size(); ++i) {
      Value right = evaluate(expression.operands[i + 1], scope);
      if (!apply(expression.comparisons[i], left, right).truthy()) return false;
      left = std::move(right);
    }
    return true;
  }

  Arguments arguments_of(const Expression& expression, const ScopePointer& scope) {
    Arguments arguments;
    for (size_t i = 1; i < expression.operands.size(); ++i) {
      const Expression& argument = expression.operands[i];
      const Value value = evaluate(argument, scope);
      if (argument.kind == Expression::Kind::Named) {
        arguments.named.set(argument.value, value);
      } else if (argument.kind == Expression::Kind::SpreadNamed) {
        for (const auto& [name, item] : value.dict()) arguments.named.set(name.text(), item);
      } else if (argument.kind == Expression::Kind::Spread) {
        const Value items = iterate(value);
        require(items.items().size() <= kMaxSpread, "a call has more than {} arguments", kMaxSpread);
        spend(items.items().size());
        arguments.positional.insert(arguments.positional.end(), items.items().begin(), items.items().end());
      } else {
        arguments.positional.push_back(value);
      }
    }
    return arguments;
  }

  Value call(const Expression& expression, const ScopePointer& scope, const Value& caller = {}) {
    const Expression& source = expression.operands[0];
    const Value callee = evaluate(source, scope);
    require(!callee.is_undefined() || source.kind != Expression::Kind::Attribute,
            "there is no method '{}' (as in transformers, none may change a list or dictionary)", source.name);
    if (!callee.object() || !callee.object()->callable()) callee.fail_expecting("something to call");
    Arguments arguments = arguments_of(expression, scope);
    if (!caller.is_undefined()) arguments.named.set("caller", caller);
    line_ = expression.line;
    ++effects_;
    return callee.object()->call(arguments);
  }

  static constexpr std::string_view kBodyName = "<body>";  // no variable can be called this
  static constexpr size_t kMaxSpread = 255;

  const Dict& variables_;
  int max_depth_;
  int depth_ = 0;
  int line_ = 1;
  size_t effects_ = 0;  // calls, and assignments to namespaces
  std::vector<std::shared_ptr<Namespace>> namespaces_;
  std::vector<ScopePointer> captured_;
};

}  // namespace

Template::Template(std::string_view source) {
  require(source.size() <= kMaxSourceBytes, "line 1: it is longer than the limit of {} bytes", kMaxSourceBytes);
  body_ = std::make_shared<const Block>(parse(source));
}

Text Template::render(const Dict& variables, const Limits& limits) const {
  const Budget budget(limits);
  Renderer renderer(variables, limits);
  try {
    return renderer.render(*body_, scope_inside(nullptr));
  } catch (const OverBudget& error) {
    throw OverBudget(fmt::format("line {}: {}", renderer.line(), error.what()));
  } catch (const Error& error) {
    fail("line {}: {}", renderer.line(), error.what());
  }
}

}  // namespace sluice::jinja
