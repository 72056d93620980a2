#include <algorithm>

#include "api/model.h"
#include "api/status.h"
#include "api/structs.h"
#include "setup/embedder.h"

using namespace sluice;
using namespace sluice::api;

int sluice_embed(sluice_model* model, const char* const* texts, size_t count, int32_t dimensions, float* vectors,
                 size_t capacity) {
  return guarded(SLUICE_INVALID_ARGUMENT, [&] {
    const LoadedModel& loaded = *pointee(model, "model").loaded;
    Embedder embedder(*loaded.model, *loaded.engine, Embedder::Task::Embed);
    const int width = embedder.checked_dimensions(dimensions != 0 ? std::optional(dimensions) : std::nullopt);
    require_room(count * width, span_of(vectors, capacity, "vectors").size());
    size_t index = 0;
    for (const char* text : span_of(texts, count, "texts")) {
      const std::string name = fmt::format("texts[{}]", index++);
      embedder.add_text(name, &pointee(text, name.c_str()));
    }
    for (const std::vector<float>& vector : embedder.embed({.dimensions = width})) {
      vectors = std::ranges::copy(vector, vectors).out;
    }
  });
}

int sluice_rerank(sluice_model* model, const char* query, const char* const* documents, size_t count, float* scores) {
  return guarded(SLUICE_INVALID_ARGUMENT, [&] {
    const LoadedModel& loaded = *pointee(model, "model").loaded;
    Embedder embedder(*loaded.model, *loaded.engine, Embedder::Task::Rerank);
    const std::span<float> out = span_of(scores, count, "scores");
    embedder.set_query(&pointee(query, "query"));
    size_t index = 0;
    for (const char* document : span_of(documents, count, "documents")) {
      const std::string name = fmt::format("documents[{}]", index++);
      embedder.add_document(name, &pointee(document, name.c_str()));
    }
    std::ranges::copy(embedder.scores(), out.begin());
  });
}
