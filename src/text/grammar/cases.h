#pragma once

// A value must meet a list of shapes at once, which is how allOf, $ref and the keywords beside them combine.

#include <functional>
#include <string>
#include <vector>

#include "text/grammar/shape.h"

namespace sluice::grammar {

// The shapes, and all that they bring in through `all_of`.
Shapes gather(ShapeSet& set, const Shapes& given);

// What the gathered shapes allow together. Types of which no value is left are taken out. May throw TooComplex.
Limits common_limits(ShapeSet& set, const Shapes& shapes);

// The shapes for the value of a property that has this name, or, with none, that is not listed.
Shapes property_shapes(const Shapes& shapes, const std::string* name,
                       const std::function<bool(const Language&)>& matches);
Shapes property_shapes(const Shapes& shapes, const std::string& name);

// True only if no value has one of these types and meets the shapes. It looks `depth` choices and properties deep.
bool contradict(ShapeSet& set, const Shapes& given, int depth, unsigned types = kAnyType);

// One gathered list for each way to take a branch of every choice, less those that plainly contradict themselves.
std::vector<Shapes> cases_of(ShapeSet& set, const Shapes& given);

// Rewrites every `none_of` and exclusive choice into `all_of` and plain choices.
void remove_negations(ShapeSet& set);

}  // namespace sluice::grammar
