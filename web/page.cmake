# sluice_embed_page(TARGET TEMPLATE) compiles this folder, and the distribution's libraries for it, into the target.

set(SLUICE_JAVASCRIPT /usr/share/javascript CACHE PATH "The folder that holds marked, katex and highlight.js")

function(sluice_embed_page target template)
  set(web ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  set(entries "")
  set(sources "")
  macro(serve path source)
    list(APPEND entries "${path}=${source}")
    list(APPEND sources "${source}")
  endmacro()
  macro(serve_library name script package otherwise)
    if(EXISTS ${SLUICE_JAVASCRIPT}/${script})
      serve(lib/${name}.js ${SLUICE_JAVASCRIPT}/${script})
    else()
      message(WARNING "The chat page will show ${otherwise} as plain text: ${SLUICE_JAVASCRIPT}/${script} is missing. "
                      "Install ${package}, or set SLUICE_JAVASCRIPT, and run CMake again.")
    endif()
    if(EXISTS /usr/share/doc/${package}/copyright)
      serve(lib/${name}.license.txt /usr/share/doc/${package}/copyright)
    endif()
  endmacro()

  file(GLOB own CONFIGURE_DEPENDS RELATIVE ${web} ${web}/*.html ${web}/*.css ${web}/*.js ${web}/*.svg)
  foreach(name ${own})
    serve(${name} ${web}/${name})
  endforeach()
  serve_library(marked marked/marked.min.js libjs-marked Markdown)
  serve_library(highlight highlight.js/highlight.min.js libjs-highlight.js code)
  serve_library(katex katex/katex.min.js libjs-katex maths)
  set(katex ${SLUICE_JAVASCRIPT}/katex)
  if(EXISTS ${katex}/katex.min.css)
    serve(lib/katex.css ${katex}/katex.min.css)
  endif()
  file(GLOB fonts CONFIGURE_DEPENDS RELATIVE ${katex} ${katex}/fonts/*.woff2)
  foreach(name ${fonts})
    serve(lib/${name} ${katex}/${name})
  endforeach()

  set(output ${CMAKE_CURRENT_BINARY_DIR}/web_files.cpp)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DTEMPLATE=${template} -DOUTPUT=${output} "-DFILES=${entries}" -P ${web}/embed.cmake
    DEPENDS ${sources} ${template} ${web}/embed.cmake
    COMMENT "Embedding the chat page"
    VERBATIM)
  target_sources(${target} PRIVATE ${output})
endfunction()
