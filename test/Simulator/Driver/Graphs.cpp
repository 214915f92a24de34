// Stream capture, and the graphs that it makes.

#include "Streams.h"

#include <algorithm>

using namespace sim;

struct CUgraph_st : Graph {};
struct CUgraphExec_st : Graph {
  /// Launches of one executable graph never overlap.
  Ticket lastLaunch = 0;
};

void sim::breakCapture(Capture &capture, CUresult status, const char *problem) {
  capture.invalidated = true;
  throw Fault(problem, status);
}

void sim::requireNoCapture() {
  for (CUstream_st *stream : liveStreams()) {
    if (!stream->frontier.isOpen())
      continue;
    Capture &capture = *stream->frontier.capture;
    if (capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL ||
        (capture.mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL &&
         capture.thread == std::this_thread::get_id()))
      breakCapture(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                   "the call is not permitted during a capture");
  }
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return call(__func__, Needs::Context, [&] {
    CUstream_st &stream = resolve(handle);
    require(liveStreams().contains(&stream),
            CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            "the legacy stream cannot be captured");
    require(!stream.frontier.isOpen(), CUDA_ERROR_ILLEGAL_STATE,
            "the stream is capturing already");
    stream.frontier = {.capture = std::make_shared<Capture>(
                           Graph{.device = stream.device}, handle, mode)};
  });
}

/// Whether every node leads to the frontier.
static bool isJoined(const Frontier &frontier) {
  const Graph &graph = frontier.capture->graph;
  std::set<size_t> reached = frontier.nodes;
  for (size_t node = graph.nodes.size(); node--;)
    if (reached.contains(node))
      reached.insert(graph.after[node].begin(), graph.after[node].end());
  return reached.size() == graph.nodes.size();
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
  *graph = nullptr;
  Lock lock;
  Frontier frontier;
  CUresult status = call(__func__, Needs::ContextToQueue, [&] {
    frontier = resolve(handle).frontier;
    require(frontier.isOpen(), CUDA_ERROR_ILLEGAL_STATE,
            "the stream is not capturing");
    Capture &capture = *frontier.capture;
    require(capture.origin == handle, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,
            "another stream began the capture");
    require(capture.mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
                capture.thread == std::this_thread::get_id(),
            CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD,
            "another thread began the capture");
    capture.ended = true;
  });
  // The capture has ended even if no graph comes of it.
  return status ? status : call(__func__, Needs::Context, [&] {
    require(!frontier.capture->invalidated && !variable("breakCaptures"),
            CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
            "an earlier call invalidated the capture");
    require(isJoined(frontier), CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
            "a stream that joined the capture was not waited for");
    create(graph, CUgraph_st{std::move(frontier.capture->graph)});
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return call(__func__, Needs::ContextToRelease,
              [&] { dispose<CUgraph_st>(graph); });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                     unsigned long long flags) {
  return call(__func__, Needs::Context, [&] {
    require(graph && !flags, CUDA_ERROR_INVALID_VALUE,
            "no graph, or flags that are not simulated");
    ++variable("graphInstantiations");
    create(executable, CUgraphExec_st{*graph});
  });
}

CUresult cuGraphExecUpdate(CUgraphExec executable, CUgraph graph,
                           CUgraphExecUpdateResultInfo *info) {
  return call(__func__, Needs::Context, [&] {
    bool matches = graph->device == executable->device &&
                   graph->after == executable->after &&
                   std::ranges::equal(graph->nodes, executable->nodes, {},
                                      &Node::name, &Node::name);
    *info = {.result = matches ? CU_GRAPH_EXEC_UPDATE_SUCCESS
                               : CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED};
    require(matches, CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE, "");
    ++variable("graphUpdates");
    executable->nodes = graph->nodes;
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return call(__func__, Needs::ContextToRelease,
              [&] { dispose<CUgraphExec_st>(executable); });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
  return call(__func__, Needs::Context, [&] {
    CUstream_st &stream = resolve(handle);
    require(executable->device == stream.device, CUDA_ERROR_INVALID_VALUE,
            "the graph belongs to another context");
    if (stream.frontier.isOpen())
      breakCapture(*stream.frontier.capture,
                   CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                   "a graph cannot be launched into a capture");
    ++variable("graphLaunches");
    std::vector<Ticket> before = predecessors(stream), tickets;
    before.push_back(executable->lastLaunch);
    Ticket start = submit({}, std::move(before));
    for (size_t i = 0; i < executable->nodes.size(); ++i) {
      std::vector<Ticket> after = {start};
      for (size_t node : executable->after[i])
        after.push_back(tickets[node]);
      tickets.push_back(submit(executable->nodes[i], std::move(after)));
    }
    tickets.push_back(start);
    executable->lastLaunch = stream.last = submit({}, std::move(tickets));
  });
}
