foreach(part tokenizer stream jinja grammar chat)
  add_subdirectory(${part})
endforeach()
