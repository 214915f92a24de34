#include "Gather.h"
#include "ampc/Runtime/Backend.h"

namespace ampc::runtime {

/// `own` has the same size on every rank.
template <typename T>
static std::vector<T> allGather(const ampc_gather &gather,
                                std::span<const T> own) {
  std::vector<T> all(own.size() * gather.ranks);
  if (!gather.all_gather(gather.context, own.data(), own.size_bytes(),
                         all.data()))
    throw Error("a gather over the ranks failed");
  return all;
}

uint8_t unionOverRanks(const ampc_gather *gather, uint8_t mask) {
  if (gather)
    for (uint8_t other : allGather<uint8_t>(*gather, {&mask, 1}))
      mask |= other;
  return mask;
}

namespace {
/// Numbers are in the machine's own form, and a text follows its length.
struct Writer {
  template <typename T>
  void operator()(const T &number) {
    bytes.append(reinterpret_cast<const char *>(&number), sizeof(T));
  }
  void operator()(const std::string &text) {
    (*this)(text.size());
    bytes += text;
  }

  std::string bytes;
};

struct Reader {
  template <typename T>
  void operator()(T &number) {
    take(sizeof(T)).copy(reinterpret_cast<char *>(&number), sizeof(T));
  }
  void operator()(std::string &text) {
    size_t size = 0;
    (*this)(size);
    text = take(size);
  }
  std::string_view take(size_t size) {
    if (size > bytes.size())
      throw Error("a gather over the ranks gave damaged bytes");
    std::string_view first = bytes.substr(0, size);
    bytes.remove_prefix(size);
    return first;
  }

  std::string_view bytes;
};
} // namespace

static void visitFields(Finding &finding, auto &visit) {
  visit(finding.cause);
  visit(finding.inGradient);
  for (std::string *text : {&finding.op, &finding.name, &finding.module,
                            &finding.source, &finding.effect})
    visit(*text);
  visit(finding.magnitude);
  visit(finding.repair);
  visit(finding.exponent);
}

std::vector<RankDiagnosis> gatherDiagnoses(const ampc_gather *gather,
                                           RankDiagnosis own) {
  if (!gather)
    return {std::move(own)};
  Writer write;
  write(own.error);
  for (Finding &finding : own.findings)
    visitFields(finding, write);

  size_t size = write.bytes.size();
  std::vector<size_t> sizes = allGather<size_t>(*gather, {&size, 1});
  size_t stride = std::ranges::max(sizes);
  write.bytes.resize(stride);
  std::vector<char> bytes = allGather<char>(*gather, write.bytes);

  std::vector<RankDiagnosis> all(sizes.size());
  for (size_t rank = 0; rank < all.size(); ++rank) {
    Reader read{{bytes.data() + rank * stride, sizes[rank]}};
    read(all[rank].error);
    while (!read.bytes.empty())
      visitFields(all[rank].findings.emplace_back(), read);
  }
  return all;
}

} // namespace ampc::runtime
