#pragma once

#include <span>

#include "engine/sequence.h"

namespace sluice {

// A mean that starts from a guess, and favours what it has seen lately.
class Estimate {
 public:
  // The guess counts as `weight` observations.
  explicit Estimate(double guess = 0, double weight = 1) : guess_(guess), weight_(weight) {}

  void observe(double sum, double count = 1) {
    sum_ += sum;
    count_ += count;
  }
  // Keeps that share of what it has seen, which moves it back toward the guess.
  void fade(double memory) {
    sum_ *= memory;
    count_ *= memory;
  }
  double value() const { return (sum_ + guess_ * weight_) / (count_ + weight_); }

 private:
  double guess_;
  double weight_;
  double sum_ = 0;
  double count_ = 0;
};

// Guesses how running sequences go on. It keeps what it knows of each by Sequence::seat.
class Drafter {
 public:
  struct Order {
    Sequence* sequence = nullptr;
    int tokens = 0;
  };

  virtual ~Drafter() = default;

  // The sequence takes its seat, and leaves it.
  virtual void start(const Sequence& sequence) = 0;
  virtual void stop(const Sequence& /*sequence*/) {}

  // Catches up with the sequence's known tokens.
  virtual void follow(const Sequence& sequence) = 0;

  // That token `index` of a draft would be right, given that those before it are; 0 if there is no such token.
  virtual double chance(const Sequence& sequence, int index) const = 0;

  // How many steps of its own a draft of that length takes.
  virtual int steps_for(int tokens) const = 0;
  // Whether those run in the model's own program, which must then have none in flight.
  virtual bool shares_program() const { return false; }

  // Adds at most so many drafts to each sequence. Returns false if that took work which it will not usually take.
  virtual bool append(std::span<const Order> orders) = 0;

  virtual void record(const Sequence& sequence, int drafted, int accepted) = 0;
};

}  // namespace sluice
