add_executable(train-classifier train_classifier.cpp)
target_link_libraries(train-classifier PRIVATE ampc)
add_dependencies(train-classifier ampc-cpu)

# That example is a project of its own. This puts it in compile_commands.json,
# for clang-tidy and clangd.
add_library(fashion-sources OBJECT EXCLUDE_FROM_ALL fashion/train_fashion.cpp)
