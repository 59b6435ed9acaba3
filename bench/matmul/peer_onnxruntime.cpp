// Both operands are inputs, as ours are, so neither is packed beforehand.
#include "peer_onnxruntime.hpp"
#include "cases.hpp"

namespace {

using namespace bench;

Name build(Graph& graph, const Case& row) {
    const Name a = graph.random_input(row.a_sizes(), 1), b = graph.random_input(row.b_sizes(), 2);
    if (!row.a_transposed && !row.b_transposed) return graph("MatMul", {a, b});
    const std::vector<Attribute> form = {{"transA", row.a_transposed}, {"transB", row.b_transposed}};
    return row.batch == 1 ? graph("Gemm", {a, b}, form)
                          : graph.node("com.microsoft", "FusedMatMul", {a, b}, form, 1)[0];
}

} // namespace

int main() { return serve_onnxruntime(cases(), build); }
