#include "text/grammar/rules.h"

#include <algorithm>

namespace sluice::grammar {

Rule Rules::add(Node node) {
  nodes_.push_back(std::move(node));
  return size() - 1;
}

Rule Rules::literal(std::string_view text) {
  return text.empty() ? sequence({}) : add({.kind = Node::Kind::Literal, .detail = std::string(text)});
}

Rule Rules::one_of(const std::vector<std::string>& texts) {
  std::vector<Rule> parts(texts.size());
  std::transform(texts.begin(), texts.end(), parts.begin(), [&](const std::string& text) { return literal(text); });
  return choice(std::move(parts));
}

Rule Rules::name(TextScanner scanner, size_t member, Rule rest) {
  return add({.kind = Node::Kind::Name,
              .member = static_cast<uint32_t>(member),
              .parts = {rest},
              .detail = std::move(scanner)});
}

Rule Rules::members(Members members) {
  std::vector<Rule> parts = {members.separator};
  for (const Members::Part& part : members.parts) parts.push_back(part.rule);
  return add({.kind = Node::Kind::Members, .parts = std::move(parts), .detail = std::move(members)});
}

bool Rules::is_possible(const Node& node) const {
  const auto possible = [&](Rule part) { return nodes_[part].possible; };
  switch (node.kind) {
    case Node::Kind::Literal: return true;
    case Node::Kind::Number: return !std::get<NumberScanner>(node.detail).empty();
    case Node::Kind::Text: return !std::get<TextScanner>(node.detail).empty();
    case Node::Kind::Name: return !std::get<TextScanner>(node.detail).empty() && possible(node.parts[0]);
    case Node::Kind::Sequence: return std::all_of(node.parts.begin(), node.parts.end(), possible);
    case Node::Kind::Choice: return std::any_of(node.parts.begin(), node.parts.end(), possible);
    case Node::Kind::Repeat: return node.count.min == 0 || possible(node.parts[0]);
    case Node::Kind::Members: break;
  }
  const auto& members = std::get<Members>(node.detail);
  Count available{0, 0};
  for (const Members::Part& part : members.parts) {
    if (part.required && !possible(part.rule)) return false;
    if (part.required) ++available.min;
    if (possible(part.rule)) available.max += part.capacity;
  }
  return !(available & members.count).empty();
}

// In rounds, so that a rule with many parts is not looked at again for each of them.
void Rules::settle(Rule first) {
  std::vector<std::vector<Rule>> users(size() - first);
  std::vector<Rule> round;
  for (Rule rule = first; rule < size(); ++rule) {
    round.push_back(rule);
    for (const Rule part : nodes_[rule].parts) {
      if (part >= first) users[part - first].push_back(rule);
    }
  }
  while (!round.empty()) {
    std::vector<Rule> next;
    for (const Rule rule : round) {
      if (nodes_[rule].possible || !is_possible(nodes_[rule])) continue;
      nodes_[rule].possible = true;
      next.insert(next.end(), users[rule - first].begin(), users[rule - first].end());
    }
    std::sort(next.begin(), next.end());
    next.erase(std::unique(next.begin(), next.end()), next.end());
    round = std::move(next);
  }
}

}  // namespace sluice::grammar
