#include "ampc/Dialect/IR/Origin.h"

#include "ampc/Dialect/IR/Ops.h"

using namespace mlir;

StringRef ampc::moduleOf(Location loc) {
  auto named = loc->findInstanceOf<NameLoc>();
  return named ? named.getName().strref().rsplit('/').first : "";
}

std::string ampc::sourceOf(Location loc) {
  auto line = loc->findInstanceOf<FileLineColRange>();
  if (!line)
    return "";
  return (line.getFilename().strref() + ":" + Twine(line.getStartLine())).str();
}

StringRef ampc::plainNameOf(Operation *op) {
  StringRef name = op->getName().stripDialect();
  if (!isa<AmpDialect>(op->getDialect()) && !isa<math::ErfOp>(op))
    name.consume_back("f");
  return name;
}
