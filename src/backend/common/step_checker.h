#pragma once

#include "backend/backend.h"

namespace sluice {

// Refuses a step that would take a program outside its memory.
class StepChecker {
 public:
  StepChecker(const Plan& plan, Limits limits);

  void check(const Step& step) const;
  void check_page(size_t pool, PageId page) const;

 private:
  void check_image(const Step& step) const;
  void check_spans(const Step& step, const Run& run) const;
  void check_run(const Step& step, const Run& run) const;
  void check_pages(const Step& step, const Run& run) const;
  void check_output(const Output& output) const;

  const Plan& plan_;
  Limits limits_;
  size_t kept_pools_;
  // The fewest rows of any table that is looked up by each, in the Image pass and in the others.
  int64_t patch_tokens_;
  int64_t patch_rows_;
  int64_t patch_columns_;
  int64_t known_tokens_;
  int64_t known_positions_;
  int64_t known_segments_;
};

}  // namespace sluice
