#include <algorithm>
#include <utility>

#include "base/error.h"
#include "text/jinja/expression_parser.h"
#include "text/jinja/syntax.h"

namespace sluice::jinja {
namespace {

using StatementKind = Statement::Kind;

class StatementParser {
 public:
  explicit StatementParser(std::string_view source) : in_(lex(source)) {}

  // Reads to the end, or if `ends` has names, to just before the one that follows a "{%".
  Block block(std::initializer_list<std::string_view> ends) {
    const ExpressionParser::Descent descent(in_);
    Block statements;
    while (in_.peek().kind != Lexeme::Kind::End) {
      const Lexeme& lexeme = in_.next();
      Statement statement{.line = lexeme.line};
      if (lexeme.kind == Lexeme::Kind::Data) {
        statement.value = in_.literal(Text(lexeme.text));
      } else if (lexeme.kind == Lexeme::Kind::OutputBegin) {
        statement.value = in_.tuple(&ExpressionParser::expression);
        in_.expect(Lexeme::Kind::OutputEnd, "'}}'");
      } else if (std::any_of(ends.begin(), ends.end(), [&](std::string_view end) { return in_.at(end); })) {
        return statements;
      } else {
        tag(statement);
        in_.expect(Lexeme::Kind::BlockEnd, "'%}'");
      }
      statements.push_back(std::move(statement));
    }
    if (ends.size() > 0) in_.fail_expecting(fmt::format("'{}'", *ends.begin()));
    return statements;
  }

 private:
  // Closes the open tag, then reads up to one of `ends`.
  Block body_before(std::initializer_list<std::string_view> ends) {
    in_.accept(":");
    in_.expect(Lexeme::Kind::BlockEnd, "'%}'");
    return block(ends);
  }

  Block body(std::string_view end) {
    Block statements = body_before({end});
    in_.next();
    return statements;
  }

  // A body that is rendered to a string, which loop controls cannot leave.
  Block captured_body(std::string_view end) {
    const int loops = std::exchange(loops_, 0);
    Block statements = body(end);
    loops_ = loops;
    return statements;
  }

  void tag(Statement& statement) {
    const std::string& name = in_.expect(Lexeme::Kind::Name, "a tag's name");
    if (name == "if") return branches(statement);
    if (name == "for") return loop(statement);
    if (name == "set") return assignment(statement);
    if (name == "with") return with(statement);
    if (name == "macro" || name == "call") return macro_or_call(statement, name == "macro");
    if (name == "filter") {
      statement.value = filters(in_.filter(in_.node(Expression::Kind::Body)));
      statement.body = captured_body("endfilter");
    } else if (name == "generation") {  // transformers marks the assistant's tokens with it, for training
      statement.kind = StatementKind::Scope;
      statement.body = body("endgeneration");
    } else if (name == "break" || name == "continue") {
      require(loops_ > 0, "line {}: '{}' is outside a loop", statement.line, name);
      statement.kind = name == "break" ? StatementKind::Break : StatementKind::Continue;
    } else {
      fail("line {}: unexpected tag '{}'", statement.line, name);
    }
  }

  void branches(Statement& statement) {
    statement.kind = StatementKind::If;
    do {
      Statement branch{.kind = StatementKind::Branch, .value = in_.tuple(&ExpressionParser::expression)};
      branch.body = body_before({"endif", "elif", "else"});
      statement.body.push_back(std::move(branch));
    } while (in_.accept("elif"));
    if (in_.accept("else")) statement.otherwise = body_before({"endif"});
    in_.next();
  }

  void loop(Statement& statement) {
    statement.kind = StatementKind::For;
    statement.target = in_.tuple(&ExpressionParser::target);
    in_.expect("in");
    statement.value = in_.tuple(&ExpressionParser::disjunction);
    if (in_.accept("if")) statement.condition = in_.expression();
    statement.recursive = in_.accept("recursive");
    ++loops_;
    statement.body = body_before({"endfor", "else"});
    --loops_;
    if (in_.accept("else")) statement.otherwise = body_before({"endfor"});
    in_.next();
  }

  Expression filters(Expression subject) {
    while (in_.accept("|")) subject = in_.filter(std::move(subject));
    return subject;
  }

  void assignment(Statement& statement) {
    statement.kind = StatementKind::Set;
    statement.target = in_.tuple(&ExpressionParser::target);
    if (in_.accept("=")) {
      statement.value = in_.tuple(&ExpressionParser::expression);
    } else {
      statement.value = filters(in_.node(Expression::Kind::Body));
      statement.body = captured_body("endset");
    }
  }

  void with(Statement& statement) {
    statement.kind = StatementKind::Scope;
    if (in_.peek().kind != Lexeme::Kind::BlockEnd) statement.parameters = parameters();
    statement.body = body("endwith");
  }

  void macro_or_call(Statement& statement, bool macro) {
    statement.kind = macro ? StatementKind::Macro : StatementKind::Call;
    if (macro) statement.target.name = in_.expect(Lexeme::Kind::Name, "a macro's name");
    if (macro || in_.at("(")) {
      in_.expect("(");
      statement.parameters = parameters();
      in_.expect(")");
    }
    if (!macro) {
      statement.value = in_.expression();
      require(statement.value.kind == Expression::Kind::Call, "line {}: 'call' needs a call", statement.line);
    }
    statement.body = captured_body(macro ? "endmacro" : "endcall");
  }

  std::vector<Expression> parameters() {
    std::vector<Expression> list;
    while (!in_.at(")")) {
      const std::string& name = in_.expect(Lexeme::Kind::Name, "a name");
      list.push_back(in_.named(name, in_.accept("=") ? in_.expression() : in_.literal({})));
      if (!in_.accept(",")) break;
    }
    return list;
  }

  ExpressionParser in_;
  int loops_ = 0;
};

}  // namespace

Block parse(std::string_view source) { return StatementParser(source).block({}); }

}  // namespace sluice::jinja
