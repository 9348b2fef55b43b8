# How a plugin is built, in this tree and against an installed one.

# Not public. `script` is a linker's version script in this folder.
function(lockstep_limit_exports target script)
  set(path ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/${script})
  target_link_options(${target} PRIVATE -Xlinker --version-script=${path} LINKER:-Bsymbolic-functions)
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${path})
endfunction()

# lockstep_add_plugin(NAME SOURCE...): the target lockstep_NAME, which builds liblockstep_NAME.so
# from C or C++. It exports the entry point alone, and its compiler may not fuse a * b + c, which
# the standard operations forbid.
function(lockstep_add_plugin name)
  set(target lockstep_${name})
  add_library(${target} MODULE ${ARGN})
  target_link_libraries(${target} PRIVATE Lockstep::plugin)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:C,CXX>:-ffp-contract=off>)
  lockstep_limit_exports(${target} plugin.map)
  set_target_properties(${target} PROPERTIES C_VISIBILITY_PRESET hidden CXX_VISIBILITY_PRESET hidden)
endfunction()
